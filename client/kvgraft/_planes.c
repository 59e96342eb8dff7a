/* Interleaves a chunk's byte planes in one pass, without the GIL.
 *
 * It is optional: where it was not compiled, planes.py does the same with numpy. Whatever it writes is
 * hashed afterwards, so a fault here can refuse a chunk but cannot pass a wrong one.
 */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdint.h>

#if defined(__x86_64__) && defined(__linux__) && defined(__GLIBC__) && !defined(__clang__)
#define FOR_EACH_PROCESSOR __attribute__((target_clones("avx2", "default")))
#else
#define FOR_EACH_PROCESSOR
#endif

FOR_EACH_PROCESSOR
static void merge2(uint8_t *restrict out, const uint8_t *restrict low, const uint8_t *restrict top, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        out[2 * i] = low[i];
        out[2 * i + 1] = top[i];
    }
}

FOR_EACH_PROCESSOR
static void merge4(uint8_t *restrict out, const uint8_t *restrict low, const uint8_t *restrict top, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        out[4 * i] = low[3 * i];
        out[4 * i + 1] = low[3 * i + 1];
        out[4 * i + 2] = low[3 * i + 2];
        out[4 * i + 3] = top[i];
    }
}

static PyObject *merge(PyObject *module, PyObject *arguments)
{
    Py_buffer low, top;
    Py_ssize_t width, held = 0, items = 0;
    PyObject *list, *result = NULL;
    if (!PyArg_ParseTuple(arguments, "y*y*nO!", &low, &top, &width, &PyTuple_Type, &list))
        return NULL;

    Py_ssize_t count = PyTuple_Size(list);
    Py_buffer *targets = PyMem_Calloc(count + 1, sizeof(Py_buffer));
    if (!targets) {
        PyErr_NoMemory();
        goto done;
    }
    int fits = width == 2 || width == 4;
    for (; fits && held < count; held++) {
        if (PyObject_GetBuffer(PyTuple_GetItem(list, held), &targets[held], PyBUF_WRITABLE) < 0)
            goto done;
        items += targets[held].len / width;
        fits = targets[held].len % width == 0 && items <= top.len;
    }
    if (!fits || low.len / (width - 1) < items) {
        PyErr_SetString(PyExc_ValueError, "the planes do not fit the targets");
        goto done;
    }

    Py_BEGIN_ALLOW_THREADS
    size_t at = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        size_t length = targets[i].len / width;
        const uint8_t *lows = (const uint8_t *)low.buf + at * (width - 1), *tops = (const uint8_t *)top.buf + at;
        if (width == 2)
            merge2(targets[i].buf, lows, tops, length);
        else
            merge4(targets[i].buf, lows, tops, length);
        at += length;
    }
    Py_END_ALLOW_THREADS
    result = Py_NewRef(Py_None);

done:
    while (held)
        PyBuffer_Release(&targets[--held]);
    PyMem_Free(targets);
    PyBuffer_Release(&low);
    PyBuffer_Release(&top);
    return result;
}

static PyMethodDef methods[] = {
    {"merge", merge, METH_VARARGS, "merge(low, top, width, targets): fill a tuple of buffers from planes."},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_planes", NULL, 0, methods};

PyMODINIT_FUNC PyInit__planes(void)
{
    return PyModuleDef_Init(&definition);
}
