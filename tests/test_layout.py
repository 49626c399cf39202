from collections import Counter
from pathlib import Path

import recognition


def test_no_folder_of_the_package_has_over_14_source_files():
    files = Path(recognition.__file__).parent.rglob("*")
    sizes = Counter(file.parent for file in files if file.suffix in (".py", ".c", ".html"))
    assert max(sizes.values()) <= 14, sizes.most_common(1)
