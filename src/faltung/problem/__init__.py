"""What is to be computed: geometry, memory layout, the epilogue and the options."""

import time

# No module that generates code is older than this, since all of them import from here.
IMPORTED_AT = time.time()
