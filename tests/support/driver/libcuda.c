/* All that cuda.bindings needs of libcuda.so.1: it asks this one function for every other. */

void *(*find)(const char *name); /* set from Python */

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, int *status) {
    *function = find(name);
    if (status) *status = !*function;
    return 0;
}
