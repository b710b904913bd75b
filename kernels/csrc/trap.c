#include "native.h"

PyMethodDef trap_methods[] = {{NULL}};
