#include "native.h"

PyMethodDef machine_methods[] = {{NULL}};
