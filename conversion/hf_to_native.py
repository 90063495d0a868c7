"""`python conversion/hf_to_native.py DIR --out run.pt` is `ruqlm export --format native`, with all its options."""

import sys

from ruqlm_cli.main import main

if __name__ == "__main__":
    sys.argv[1:1] = ["export", "--format", "native"]
    main()
