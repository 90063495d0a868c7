"""`python conversion/native_to_hf.py run.pt --out DIR` is `ruqlm convert`, with all its options."""

import sys

from ruqlm_cli.main import main

if __name__ == "__main__":
    sys.argv[1:1] = ["convert"]
    main()
