#include "native.h"

PyMethodDef count_methods[] = {{NULL}};
