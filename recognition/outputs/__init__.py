"""What a command may replace or delete: only what it wrote, and only while that is unchanged.

It knows its own files by a record of their checksums, and never by a name or a suffix.
"""

from recognition.outputs.folder import OutputFolder, check_loss, replacing_folder
from recognition.outputs.reports import is_our_report, write_report
