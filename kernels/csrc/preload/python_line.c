/* Finds the line of Python that the calling thread is running, in CPython 3.11 to 3.14.
 *
 * CPython's public API for frames allocates and needs the GIL, which inference engines release. So this file reads the
 * interpreter's internal frames, which don't change while their thread is in a signal handler.
 */
#include "python_line.h"

#include <stddef.h>

/* Weak symbols, which are null if the program is not Python. */
#define IF_PYTHON extern __attribute__((weak, visibility("default")))
IF_PYTHON const unsigned long Py_Version;
IF_PYTHON char PyCode_Type[], PyUnicode_Type[];
IF_PYTHON char *PyGILState_GetThisThreadState(void);
IF_PYTHON int PyCode_Addr2Line(char *code, int offset);
IF_PYTHON ssize_t PyUnicode_GetLength(char *text);
IF_PYTHON uint32_t PyUnicode_ReadChar(char *text, ssize_t index);
/* Only the free-threaded build has this symbol. Its objects are laid out differently, so it is not supported. */
IF_PYTHON void _Py_DecRefShared(char *object);

/* Byte offsets of pointers in CPython's structures, with one Layout for each version.
 *   top:            in the thread state, the innermost frame (up to 3.12, a _PyCFrame)
 *   through:        in that _PyCFrame, the innermost frame; -1 from 3.13
 *   code, previous: in a frame, its code object and its caller's frame */
typedef struct { int top, through, code, previous; } Layout;
static const Layout LAYOUTS[] = {{56, 8, 32, 48}, {56, 0, 0, 8}, {72, -1, 0, 8}, {72, -1, 0, 8}};
enum { FIRST_VERSION = 0x30b, TYPE_AT = 8, BASIC_SIZE_AT = 32, INSTRUCTION_AT = 56, FILENAME_AT = 112 };
enum { DEEPEST = 256, REFERENCE_TAGS = 3 };

static char *field(const char *object, int offset) { return *(char *const *)(object + offset); }

static const Layout *known_layout(void) {
    if (!&Py_Version || _Py_DecRefShared) return NULL;
    unsigned long index = (Py_Version >> 16) - FIRST_VERSION;
    return index < sizeof LAYOUTS / sizeof *LAYOUTS ? &LAYOUTS[index] : NULL;
}

static char *top_frame(const Layout *layout) {
    char *thread = layout ? PyGILState_GetThisThreadState() : NULL;
    char *top = thread ? field(thread, layout->top) : NULL;
    return top && layout->through >= 0 ? field(top, layout->through) : top;
}

static void write_utf8(char to[TEXT_BYTES], char *text) {
    char *last = to + TEXT_BYTES - 5;
    for (ssize_t k = 0, length = PyUnicode_GetLength(text); k < length && to < last; k++) {
        uint32_t point = PyUnicode_ReadChar(text, k);
        int more = (point > 0x7f) + (point > 0x7ff) + (point > 0xffff);
        *to++ = more ? 0xff80 >> more | point >> 6 * more : point;
        while (more--) *to++ = 0x80 | (point >> 6 * more & 0x3f);
    }
    *to = 0;
}

static bool read_frame(PythonLine *to, char *frame, const Layout *layout) {
    char *code = (char *)((uintptr_t)field(frame, layout->code) & ~(uintptr_t)REFERENCE_TAGS);
    if (!code || field(code, TYPE_AT) != PyCode_Type) return false;
    char *script = field(code, FILENAME_AT), *bytecode = code + (ptrdiff_t)field(PyCode_Type, BASIC_SIZE_AT);
    if (field(script, TYPE_AT) != PyUnicode_Type) return false;
    int line = PyCode_Addr2Line(code, field(frame, INSTRUCTION_AT) - bytecode);
    if (line <= 0) return false;
    write_utf8(to->script, script);
    to->line = line, to->hash = mix(hash_of(to->script), line);
    return true;
}

static bool is_installed(const char *script) {
    return strstr(script, "/lib/python3") || strstr(script, "/lib64/python3") || strstr(script, "-packages/") ||
           !strncmp(script, "<frozen ", 8) || !strcmp(script, "<shim>");
}

const PythonLine *python_line(void) {
    static PER_THREAD PythonLine found;
    static PER_THREAD uint64_t found_for;
    const Layout *layout = known_layout();
    char *top = top_frame(layout), *frame = top, *innermost = NULL;
    uint64_t stack = 0; /* a hash of the call stack, so that the last answer can be reused while it is unchanged */
    for (int depth = 0; frame && depth < DEEPEST; depth++, frame = field(frame, layout->previous))
        stack = mix(stack, (uintptr_t)field(frame, INSTRUCTION_AT));
    if (stack == found_for) return &found;
    found_for = stack, frame = top;
    found.line = found.hash = found.script[0] = 0;
    for (int depth = 0; frame && depth < DEEPEST; depth++, frame = field(frame, layout->previous)) {
        if (!read_frame(&found, frame, layout)) continue;
        if (!is_installed(found.script)) return &found;
        if (!innermost) innermost = frame;
    }
    if (innermost) read_frame(&found, innermost, layout);
    return &found;
}
