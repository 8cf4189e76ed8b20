"""The lint that holds a function's name to whether it can yield."""

import subprocess

from harness.daemon import ROOT

PRELUDE = """
struct ops { void (*run)(void); void (*run_wait)(void); };
void plain(int n, void (*run)(void));
void patient(int n, void (*run_wait)(void));
#define NAP() sleep_wait(1)
#define NAP_TWICE() NAP(); NAP()
#define QUICK(f) {.run = (f)}
#define SLOW(f) {.run_wait = (f)}
"""

WRONG = {
    "void f(void) { sleep_wait(1); }": "f calls sleep_wait",
    "int f(void) { if (a) { return b ?: sleep_wait(1); } }": "f calls sleep_wait",
    "void f(struct ops *ops) { ops->run_wait(); }": "f calls run_wait",
    "void f(void) { table_wait[i](); }": "f calls table_wait",
    "void f(void) { NAP_TWICE(); }": "f calls NAP_TWICE",
    "#define MAKE(x) void x##_now(void) { sleep_wait(1); }": "_now calls sleep_wait",
    "struct ops o = {.run = sleep_wait};": "sleep_wait goes to run,",
    "struct ops o = {sleep_wait};": "without a designator",
    "struct ops o = QUICK(sleep_wait);": "sleep_wait goes to run,",
    "void (*table[])(void) = {[1] = sleep_wait};": "sleep_wait goes to table,",
    "void f_wait(void) { o.run = a ? b : &sleep_wait; }": "sleep_wait goes to run,",
    "void f_wait(void) { o.run = o.run_wait; }": "run_wait goes to run,",
    "void f_wait(void) { void (*p)(void) = sleep_wait; }": "sleep_wait goes to p,",
    "void f_wait(void) { plain(g(1, 2), sleep_wait); }": "parameter 2 of plain",
    "void f_wait(void) { reactor_call_wait(r, sleep_wait, 0); }": "2 of reactor_call_wait",
    "void f(void) { qsort(a, 1, 1, compare_wait); }": "parameter 4 of qsort",
    "void *f(void) { return sleep_wait; }": "the result of a function",
}

RIGHT = """
int sleep_wait(int us);
handler one_wait, two_wait;
#define MAKE(x) void x##_wait(void) { sleep_wait(1); }
struct ops a = {.run = f, .run_wait = sleep_wait}, b = SLOW(sleep_wait), c = SLOW(f);
void (*table_wait[])(void) = {[0] = f, [1] = sleep_wait};
void f_wait(void) { NAP_TWICE(); a.run_wait(); table_wait[0](); qsort(a, 1, 1, compare_wait); }
void f(void)
{
	/* sleep_wait(1); } */
	puts("sleep_wait(1) \\" }"), putchar('}');
	epoll_wait(0, 0, 0, 0);
	if (a.run_wait && !b.run_wait)
		patient(1, sleep_wait);
	fiber_spawn(f_wait, NULL);
}
"""


def check(*paths):
    return subprocess.run([ROOT / "scripts/check_waits.py", *paths], capture_output=True, text=True)


def test_each_way_to_hide_a_wait_is_found(tmp_path):
    (source := tmp_path / "wrong.c").write_text(PRELUDE + "\n".join(WRONG) + "\n")
    result = check(source)
    found = dict(line.split(": ", 1) for line in result.stdout.splitlines())
    assert (result.returncode, len(found)) == (1, len(WRONG)), result
    for line, words in enumerate(WRONG.values(), PRELUDE.count("\n") + 1):
        assert words in found[f"{source}:{line}"]


def test_code_that_keeps_the_rule_passes(tmp_path):
    (source := tmp_path / "right.c").write_text(PRELUDE + RIGHT)
    result = check(source)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
