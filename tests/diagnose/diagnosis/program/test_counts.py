"""`run` counts every stall of a program that does not know, or says that it could not."""

import os
import signal
import subprocess
import sys
from collections import Counter

import pytest

from layerlag.diagnose.diagnosis.program import run
from layerlag.probes.trap.counter import why_cannot_trap
from layerlag.probes.trap.symbols import shorten_signature

from support.programs import program

pytestmark = pytest.mark.skipif(why_cannot_trap() is not None, reason=str(why_cannot_trap()))

HELPERS = """
sigjmp_buf back;
void leave(int number) { puts("caught"); siglongjmp(back, 1); }
void say(int number) { printf("signal %d\\n", number); }
void block_all(void) { sigset_t all; sigfillset(&all); pthread_sigmask(SIG_SETMASK, &all, NULL); }
void *say_mask(void *n) {
    sigset_t mask;
    sigprocmask(SIG_BLOCK, NULL, &mask);
    printf("%d %d\\n", sigismember(&mask, SIGFPE), sigismember(&mask, SIGUSR1));
    return stall_in_thread(n);
}
void *mask_and_stall(void *n) { SET_MODE_UNSEEN(0x1f80); return stall_in_thread(n); }
void on_timer(union sigval value) { stall(5); sink = 1; }
void say_fault(int number, siginfo_t *info, void *context) {
    void *address = (void *)((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    printf("%d %d\\n", info->si_code, info->si_addr == address);
    printf("%d\\n", dladdr(info->si_addr, &(Dl_info){0})), fflush(stdout), _exit(0);
}
void say_underflow(void) { printf("%d\\n", !!fetestexcept(FE_UNDERFLOW)); }
volatile int nought;
volatile float huge = 3e38f, exact = 0x1p-140f, inexact = 0x3p-149f;
"""
AGAIN = "if (count > 1) return stall(70), 0; stall(30);"

# The body of main, which stalls 100 times.
COUNTED = {
    "threads": "stall(10); in_thread(stall_in_thread, 40); in_thread(stall_in_thread, 50);",
    "free instructions": "stall(100); for (int k = 0; k < 50; k++) sink = tiny * zero + tiny;",
    "fork": "stall(10); if (!fork()) stall(60), _exit(0); wait(NULL); stall(30);",
    "exec": AGAIN + 'execl("/absent", "x", NULL); execl(words[0], "x", "again", NULL);',
    "execle": AGAIN + 'execle(words[0], "x", "again", NULL, environ);',
    "fexecve": AGAIN + 'fexecve(fileno(fopen(words[0], "r")), (char *[]){"x", "again", NULL}, environ);',
    "posix_spawn": AGAIN + 'posix_spawn(NULL, *words, 0, 0, (char *[]){"x", "y", 0}, environ); wait(0);',
    "system": AGAIN + 'setenv("P", words[0], 1); system("\\"$P\\" again");',
    "closed files": "for (int k = 3; k < 999; k++) close(k); stall(100);",
    "_exit": "stall(100); _exit(7);",
    "crash": "stall(100); *(volatile int *)0 = 1;",
    "killed": "stall(100); raise(SIGKILL);",
    "division by zero": "stall(100); return count / nought;",
    "breakpoint": 'stall(100); __asm__("int3");',
    "handlers": "signal(SIGFPE, say); signal(SIGTRAP, say); signal(SIGURG, say); stall(100); raise(SIGFPE);"
    'raise(SIGTRAP); raise(SIGURG); printf("%d", signal(SIGFPE, SIG_DFL) == say);',
    "one-shot handler": "sysv_signal(SIGFPE, say); stall(100); raise(SIGFPE); fflush(0); raise(SIGFPE);",
    "longjmp": "signal(SIGFPE, leave); if (!sigsetjmp(back, 1)) return count / nought; stall(100);",
    "ignored": "signal(SIGFPE, SIG_IGN); raise(SIGFPE); stall(100);",
    "blocked": "say_mask(0); block_all(); say_mask((void *)30); in_thread(say_mask, 70);",
    "fesetenv": "stall(10); fesetenv(FE_DFL_ENV); stall(40); fenv_t e; feholdexcept(&e); stall(50);",
    "flushed for a while": "stall(60); unsigned mode = _mm_getcsr(); _mm_setcsr(0x9fc0); stall(500);"
    "_mm_setcsr(mode); stall(40);",
    "a mode of its own": "unsigned mode = _mm_getcsr(); _mm_setcsr(0x7f80); stall(60); sink = tiny * zero;"
    'printf("%d", _MM_GET_ROUNDING_MODE()); _mm_setcsr(mode); stall(40);',
    "a small signal stack": "char *memory = mmap(0, 1 << 16, 0, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);"
    "stack_t set = {memory + 8192, 0, 4096}, got; mprotect(set.ss_sp, 4096, PROT_READ | PROT_WRITE);"
    'printf("%d", sigaltstack(&set, NULL)); stall(100); sigaltstack(NULL, &got);'
    'printf("%d %zu", got.ss_sp == set.ss_sp, got.ss_size);',
    "an old overflow flag": "sink = huge * huge; feenableexcept(FE_OVERFLOW); stall(100);",
    "a real overflow": "struct sigaction action = {.sa_sigaction = say_fault, .sa_flags = SA_SIGINFO};"
    "sigaction(SIGFPE, &action, NULL); feenableexcept(FE_OVERFLOW); stall(100); sink = huge * huge;",
    "the underflow flag": "tiny = exact; stall(20); say_underflow(); tiny = inexact; stall(20);"
    "say_underflow(); tiny = exact; stall(20); say_underflow();"
    "feclearexcept(FE_ALL_EXCEPT); stall(40); say_underflow();",
}

# The body of main, and the words of the finding.
MISSED = {
    "masked": ("SET_MODE_UNSEEN(0x1f80); stall(5);", "turned off"),
    "masked, then _exit": ("SET_MODE_UNSEEN(0x1f80); stall(5); _exit(0);", "turned off"),
    "masked in a thread": ("in_thread(mask_and_stall, 5);", "turned off"),
    "masked and put back": (
        "unsigned mode = _mm_getcsr(); SET_MODE_UNSEEN(0x1f80); stall_for(0.1); _mm_setcsr(mode);",
        "turned off",
    ),
    "x87": (
        "volatile long double x = 1e-4940L, y;"
        "for (clock_t end = clock() + CLOCKS_PER_SEC / 5; clock() < end;)"
        "for (int k = 0; k < 9999; k++) y = x * half * half * half;",
        "x87",
    ),
    "own traps": ("feenableexcept(FE_UNDERFLOW); stall(1);", "traps underflow itself"),
    "scrubbed": (AGAIN + 'execle(words[0], "x", "again", NULL, (char *[]){NULL});', "scrubbed"),
    "scrubbed shell": ('unsetenv("LD_PRELOAD"); system("exit 0");', "exit 0 did not load"),
    "timer thread": (
        "timer_t t; struct sigevent e = {.sigev_notify = SIGEV_THREAD, .sigev_notify_function = on_timer};"
        "timer_create(CLOCK_MONOTONIC, &e, &t); timer_settime(t, 0, &(struct itimerspec){{0}, {0, 1}}, 0);"
        "while (sink != 1) usleep(1000);",
        "SIGEV_THREAD",
    ),
}


def unchanged(command, capfd):
    """The report of a run, whose output and status must be those of a run without it."""
    plain = subprocess.run(command, capture_output=True, text=True)
    report = run(command)
    assert (report.summary.exit_code, *capfd.readouterr()) == (plain.returncode, plain.stdout, plain.stderr)
    return report


def messages(report):
    return " ".join(finding.message for finding in report.findings)


@pytest.mark.parametrize("case", COUNTED)
def test_it_counts_exactly_and_changes_nothing(case, tmp_path, capfd):
    path = program(tmp_path / "program", COUNTED[case], before=HELPERS)
    report = unchanged([path], capfd)
    assert (report.summary.subnormal_ops, report.summary.basis) == (100, "hardware"), messages(report)
    assert [(place.library, place.symbol, place.line) for place in report.places] == [(path, "stall", None)]


@pytest.mark.parametrize("case", MISSED)
def test_what_it_misses_it_says_and_never_as_0(case, tmp_path, capfd):
    body, words = MISSED[case]
    report = unchanged([program(tmp_path / "program", body, before=HELPERS)], capfd)
    assert report.summary.basis == "partial"
    assert report.summary.subnormal_ops != 0
    assert words in messages(report)


@pytest.mark.parametrize("mode", ["0x9fc0", "_mm_getcsr() | 0x8040"])
def test_a_flushed_program_counts_0_even_past_the_budget(mode, tmp_path):
    body = f"_mm_setcsr({mode}); stall(99); tiny = 2e-38f; stall(99999);"
    summary = run([program(tmp_path / "program", body)], budget=10).summary
    assert (summary.subnormal_ops, summary.basis) == (0, "hardware")


def test_a_static_program_is_named_wherever_it_runs(tmp_path):
    dynamic = program(tmp_path / "dynamic", "stall(9);")
    static = program(tmp_path / "static", "stall(5); if (count > 1) execv(words[1], words + 1);", "-static")
    for command, expected in (
        ([static], (None, "unwatched")),
        (["sh", "-c", '"$0"; "$1"', static, dynamic], (9, "partial")),
        ([static, dynamic], (9, "partial")),
    ):
        report = run(command)
        assert (report.summary.subnormal_ops, report.summary.basis) == expected
        assert f"{static} did not load" in messages(report)
    assert run([static], ignore=["static"]).summary.basis == "unwatched"
    report = run(["sh", "-c", '"$0"; true', static], ignore=["static"])
    assert (report.summary.subnormal_ops, report.summary.basis) == (0, "hardware")
    assert static in messages(report)


def test_pythons_search_for_a_library_leaves_the_count_whole():
    report = run([sys.executable, "-c", "import ctypes.util; ctypes.util.find_library('m')"])
    assert report.summary.basis == "hardware"


def test_a_process_that_outlives_the_program_makes_it_partial(tmp_path, capfd):
    report = run(
        [program(tmp_path / "program", 'int id = fork(); if (id) printf("%d", id); else sleep(60);')]
    )
    os.kill(int(capfd.readouterr().out), signal.SIGKILL)
    assert (report.summary.subnormal_ops, report.summary.basis) == (None, "partial")
    assert "still running" in messages(report)


def test_places_name_libraries_and_symbols_with_the_largest_first(tmp_path):
    library = program(tmp_path / "lib one.so", "", "-shared", "-fPIC", before="STALLING(_ZN2ns4workEl)")
    body = 'stall(3); ((void (*)(long))dlsym(dlopen(words[1], RTLD_NOW), "_ZN2ns4workEl"))(8);'
    path = program(tmp_path / "program", body, "-no-pie")
    places = [(place.library, place.symbol, place.subnormal_ops) for place in run([path, library]).places]
    assert places == [(library, "ns::work", 8), (path, "stall", 3)]


def test_python_is_counted_by_line_in_threads_and_children(tmp_path, capfd):
    script = tmp_path / "größe.py"
    script.write_text(
        "import faulthandler, subprocess, sys, threading\n"
        "faulthandler.enable()\n"
        "small = sys.float_info.min\n"
        "def work(times):\n"
        "    for _ in range(times): small * 0.3\n"
        "if sys.argv[1:]:\n"
        "    for _ in range(200): small * 0.3\n"
        "else:\n"
        "    subprocess.run([sys.executable, __file__, 'child'], check=True)\n"
        "    (thread := threading.Thread(target=work, args=(300,))).start(); thread.join()\n"
        "    import fractions; fractions.Fraction(3, 10) * small\n",
        encoding="utf-8",
    )
    report = unchanged([sys.executable, str(script)], capfd)
    assert report.summary.basis == "hardware"
    lines = Counter()
    for place in report.places:  # the interpreter may multiply in more than one function
        lines[place.line] += place.subnormal_ops
    assert lines == {f"{script}:5": 300, f"{script}:7": 200, f"{script}:11": 1}


def test_a_probe_in_the_program_says_why_it_cannot_count(capfd):
    run(
        [
            sys.executable,
            "-c",
            "from layerlag.probes.trap.counter import why_cannot_trap; print(why_cannot_trap())",
        ]
    )
    assert "`layerlag run` is already counting" in capfd.readouterr().out


def test_it_runs_in_a_python_that_was_built_without_memfd_create(monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    assert run(["true"]).summary.subnormal_ops == 0


def test_numpy_raises_only_for_the_underflows_that_it_would_have(capfd):
    script = """if True:
        import numpy as np
        np.seterr(all="raise")
        for value in (2.0**-126, 1.1e-38, 2.0**-126):
            try:
                print(np.float32([value] * 40).view(np.uint32)[0], (np.float32([value] * 40) / 1024).sum())
            except FloatingPointError as error:
                print(error)
    """
    assert unchanged([sys.executable, "-c", script], capfd).summary.subnormal_ops > 0


def test_address_sanitizer_runs_or_is_named_as_the_reason(tmp_path, capfd):
    plain = program(tmp_path / "plain", "stall(100);", "-fsanitize=address")
    assert unchanged([plain], capfd).summary.subnormal_ops == 100
    own_options = 'const char *__asan_default_options(void) { return ""; }'
    report = run([program(tmp_path / "own", "stall(100);", "-fsanitize=address", before=own_options)])
    assert report.summary.basis == "unwatched"
    assert "verify_asan_link_order=0" in messages(report)


@pytest.mark.parametrize(
    ("signature", "name"),
    [
        (
            "void at::native::(anonymous namespace)::exp<float, 8>(at::Tensor const&, int (*)(long))",
            "at::native::exp",
        ),
        (
            "std::vector<int, std::allocator<int> >::operator[](unsigned long) const",
            "std::vector::operator[]",
        ),
        ("bool ns::operator< <float>(ns::A<float> const&, float)", "ns::operator<"),
        (
            "ns::run(long)::{lambda(char**, long)#2}::operator()(char**, long) const [clone .cold]",
            "ns::run::lambda",
        ),
        ("ns::name[abi:cxx11](int) &&", "ns::name"),
    ],
)
def test_a_cpp_symbol_is_shortened_to_its_functions_name(signature, name):
    assert shorten_signature(signature) == name
