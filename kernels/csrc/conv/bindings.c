#include "native.h"

PyMethodDef conv_methods[] = {{NULL}};
