// What direct calls use of Python's stable ABI, and of PyTorch's from 2.14 on.
//
// Every symbol is weak, since the shim also loads without Python and on earlier releases of PyTorch. No object's layout
// is used, so one build serves every interpreter.
#pragma once

#include <sys/types.h>
#include <torch/csrc/stable/c/shim.h>

#define MIE_WEAK __attribute__((weak, visibility("default")))

extern "C" {

struct PyObject;

struct PyMethodDef {
  const char* name;
  PyObject* (*call)(PyObject* self, PyObject* const* values, ssize_t positional, PyObject* keywords);
  int flags;
  const char* doc;
};
constexpr int kPyFastCallWithKeywords = 0x82;

MIE_WEAK extern PyObject _Py_NoneStruct, _Py_TrueStruct, _Py_FalseStruct;
MIE_WEAK extern PyObject PyFloat_Type, PyList_Type, PyLong_Type, PyTuple_Type, PyUnicode_Type;
MIE_WEAK extern PyObject* PyExc_UserWarning;

MIE_WEAK void Py_IncRef(PyObject*);
MIE_WEAK void Py_DecRef(PyObject*);
MIE_WEAK PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject* self, PyObject* module);
MIE_WEAK PyObject* PyDict_New();
MIE_WEAK int PyDict_SetItem(PyObject*, PyObject* key, PyObject* value);
MIE_WEAK void PyErr_Clear();
MIE_WEAK PyObject* PyErr_NoMemory();
MIE_WEAK PyObject* PyErr_Occurred();
MIE_WEAK int PyErr_WarnEx(PyObject* category, const char* message, ssize_t level);
MIE_WEAK void* PyEval_SaveThread();
MIE_WEAK void PyEval_RestoreThread(void*);
MIE_WEAK double PyFloat_AsDouble(PyObject*);
MIE_WEAK long long PyLong_AsLongLong(PyObject*);
MIE_WEAK void* PyLong_AsVoidPtr(PyObject*);
MIE_WEAK PyObject* PyLong_FromVoidPtr(void*);
MIE_WEAK PyObject* PyObject_Call(PyObject*, PyObject* args, PyObject* kwargs);
MIE_WEAK PyObject* PyObject_CallFunctionObjArgs(PyObject*, ...);
MIE_WEAK PyObject* PyObject_Type(PyObject*);
MIE_WEAK PyObject* PySequence_Tuple(PyObject*);
MIE_WEAK PyObject* PyTuple_GetItem(PyObject*, ssize_t);
MIE_WEAK PyObject* PyTuple_New(ssize_t);
MIE_WEAK int PyTuple_SetItem(PyObject*, ssize_t, PyObject* stolen);
MIE_WEAK ssize_t PyTuple_Size(PyObject*);
MIE_WEAK int PyType_IsSubtype(PyObject*, PyObject* base);
MIE_WEAK int PyUnicode_Compare(PyObject*, PyObject*);
MIE_WEAK const char* PyUnicode_AsUTF8AndSize(PyObject*, ssize_t* size);

MIE_WEAK AOTITorchError torch_tensor_from_pyobject(void* object, AtenTensorHandle* made);
MIE_WEAK AOTITorchError torch_tensor_to_pyobject(AtenTensorHandle, void* type, void** made);
}
