"""Looking at a page in a real browser."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import unquote

import pytest

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
needs_chromium = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
# Our pages allow no script but their own, so this one opens them in a frame.
PROBE = """<!doctype html><meta charset="utf-8"><iframe src="ADDRESS" width="1200"></iframe>
<pre></pre><script>
onload = () => {
  const page = frames[0].document, all = (query) => [...page.querySelectorAll(query)];
  const found = (() => { SCRIPT })();
  document.querySelector("pre").textContent = encodeURIComponent(JSON.stringify(found));
};
</script>"""


def in_chromium(path, script):
    """What `script` returns. It has the document as `page`, and `all(selector)`."""
    flags = ["--headless", "--disable-gpu", "--allow-file-access-from-files"]
    if os.geteuid() == 0:  # As root, Chromium starts only without its sandbox.
        flags.append("--no-sandbox")
    flags += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        probe = Path(folder, "probe.html")
        probe.write_text(PROBE.replace("ADDRESS", path.as_uri()).replace("SCRIPT", script))
        command = [
            CHROMIUM,
            *flags,
            f"--user-data-dir={folder}/profile",
            "--dump-dom",
            probe.as_uri(),
        ]
        shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    return json.loads(unquote(shown.stdout.partition("<pre>")[2].partition("</pre>")[0]))
