# Turns a page of the checkout into the one that is installed: all lie in one folder, and the
# programs are on the PATH. A line that speaks of a checkout means the checkout's names.
s,](doc/,](,g
/checkout/b
s,scripts/\(rpc\|top\|qualify\)\.py,penstock-\1,g
s,\(^\|[ `"]\)build/bin/,\1,g
