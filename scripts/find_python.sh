#!/bin/sh
# Prints the first Python on PATH that kvbaton supports, or nothing.
for python in python3 python3.13 python3.12 python3.11; do
    if "$python" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' 2>/dev/null; then
        echo "$python"
        break
    fi
done
