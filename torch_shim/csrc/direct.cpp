// Eager calls on plain CPU tensors, from Python straight to their kernel. Matching the schema, boxing and dispatching
// would take longer than a small operator does.
//
// Anything else goes to the dispatcher. So does a call that is refused, which has written nothing, to get its error.
#include <algorithm>
#include <array>
#include <memory>
#include <optional>

#include "call.h"
#include "python_abi.h"

namespace mie_torch::direct {
namespace {

constexpr size_t kMostArguments = 48;

using Object = std::unique_ptr<PyObject, decltype(&Py_DecRef)>;

Object owned(PyObject* object) { return {object, Py_DecRef}; }

// Valid for as long as `object` is.
PyObject* type_of(PyObject* object) { return owned(PyObject_Type(object)).get(); }

// The layout of `_Operator` in direct.py, which keeps it alive.
struct Operator {
  const char* name;
  // For each argument: its kind, whether it may be None, its interned name, and its default or the ellipsis.
  const Kind* kinds;
  const bool* is_optional;
  PyObject* const* names;
  PyObject* const* defaults;
  size_t arguments, positional, outputs;
  PyObject *dispatch, *is_thread_plain, *is_negated, *requires_grad, *count_write;
  PyObject* plain_types[2];
  Kernel kernel;
};

bool gives(PyObject* answer, PyObject* function, PyObject* argument) {
  return owned(PyObject_CallFunctionObjArgs(function, argument, nullptr)).get() == answer;
}

using Arguments = std::array<PyObject*, kMostArguments>;

// Puts the arguments in the schema's order.
bool order(const Operator& op, PyObject* const* values, size_t positional, PyObject* keywords, Arguments& bound) {
  if (positional > op.positional) return false;
  std::copy(op.defaults + positional, op.defaults + op.arguments, std::copy_n(values, positional, bound.begin()));
  for (ssize_t at = 0, count = keywords ? PyTuple_Size(keywords) : 0; at < count; ++at) {
    PyObject* const keyword = PyTuple_GetItem(keywords, at);
    const auto first = op.names + positional, end = op.names + op.arguments;
    auto found = std::find(first, end, keyword);
    // A name that was built at run time is not interned.
    if (found == end)
      found = std::find_if(first, end, [&](PyObject* name) { return !PyUnicode_Compare(name, keyword); });
    if (found == end) return false;
    bound[found - op.names] = values[positional + at];
  }
  return true;
}

// Zero tensors and functional wrappers have no memory behind their offset.
bool has_dense_cpu_memory(const Tensor& tensor) {
  int32_t layout = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_layout(tensor.get(), &layout));
  if (layout != aoti_torch_layout_strided() || !tensor.is_cpu()) return false;
  const auto address = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  return address != tensor.storage_offset() * tensor.element_size() || tensor.numel() == 0;
}

// Nothing if the object is not exactly of its kind.
std::optional<Value> convert(const Operator& op, Kind kind, PyObject* object) {
  PyObject* const type = type_of(object);
  if (kind == kTensor || kind == kWritten) {
    AtenTensorHandle handle = nullptr;
    if ((type != op.plain_types[0] && type != op.plain_types[1]) || torch_tensor_from_pyobject(object, &handle))
      return {};
    Tensor tensor(handle);
    const bool may_record = aoti_torch_grad_mode_is_enabled() && !gives(&_Py_FalseStruct, op.requires_grad, object);
    if (!may_record && has_dense_cpu_memory(tensor) && gives(&_Py_FalseStruct, op.is_negated, object)) return tensor;
  } else if (kind == kInt && type == &PyLong_Type) {
    return int64_t{PyLong_AsLongLong(object)};
  } else if (kind == kFlag && (object == &_Py_TrueStruct || object == &_Py_FalseStruct)) {
    return int64_t{object == &_Py_TrueStruct};
  } else if (kind == kFloat && (type == &PyFloat_Type || type == &PyLong_Type)) {
    return PyFloat_AsDouble(object);
  } else if (kind == kText && type == &PyUnicode_Type) {
    ssize_t size = 0;
    if (const char* text = PyUnicode_AsUTF8AndSize(object, &size)) return std::string(text, size);
  } else if (kind == kSizes && (type == &PyList_Type || PyType_IsSubtype(type, &PyTuple_Type))) {
    const Object items = owned(PySequence_Tuple(object));
    if (!items) return {};
    std::vector<int64_t> sizes(PyTuple_Size(items.get()));
    for (size_t at = 0; at < sizes.size(); ++at) {
      PyObject* const item = PyTuple_GetItem(items.get(), at);
      if (type_of(item) != &PyLong_Type) return {};
      sizes[at] = PyLong_AsLongLong(item);
    }
    return sizes;
  }
  return {};
}

bool load(const Operator& op, const Arguments& bound, Frame& frame) {
  frame.arguments.reserve(op.arguments);
  for (size_t at = 0; at < op.arguments; ++at) {
    auto value = op.is_optional[at] && bound[at] == &_Py_NoneStruct ? Value() : convert(op, op.kinds[at], bound[at]);
    if (!value) return false;
    frame.arguments.push_back(std::move(*value));
  }
  return !PyErr_Occurred();
}

// Whether the kernel has run.
bool try_to_run(const Operator& op, const Arguments& bound, Frame& frame) {
  // Not a guard object: taking the lock back ends a daemon thread while Python exits, by unwinding.
  void* thread = nullptr;
  bool has_run = false;
  try {
    if (!load(op, bound, frame)) return false;
    thread = PyEval_SaveThread();
    op.kernel(frame);
    has_run = true;
  } catch (const std::exception&) {
  }
  if (thread) PyEval_RestoreThread(thread);
  return has_run;
}

PyObject* to_python(const Tensor& tensor) {
  void* object = nullptr;
  return torch_tensor_to_pyobject(tensor.get(), nullptr, &object) ? PyErr_NoMemory() : static_cast<PyObject*>(object);
}

// A tuple of `count` new references, or null if one is.
template <class Item>
PyObject* tuple_of(size_t count, Item item) {
  Object tuple = owned(PyTuple_New(count));
  for (size_t at = 0; tuple && at < count; ++at) {
    PyObject* const made = item(at);
    if (!made || PyTuple_SetItem(tuple.get(), at, made)) return nullptr;
  }
  return tuple.release();
}

PyObject* finish(const Operator& op, const Arguments& bound, const Frame& frame) {
  for (size_t at = 0; at < op.arguments; ++at) {
    const bool is_written = op.kinds[at] == kWritten && bound[at] != &_Py_NoneStruct;
    if (is_written && !gives(&_Py_NoneStruct, op.count_write, bound[at])) return nullptr;
  }
  if (frame.warning && PyErr_WarnEx(PyExc_UserWarning, frame.warning, 1)) return nullptr;
  if (op.outputs > 1) return tuple_of(op.outputs, [&](size_t at) { return to_python(frame.outputs[at]); });
  if (op.outputs == 1) return to_python(frame.outputs[0]);
  Py_IncRef(&_Py_NoneStruct);
  return &_Py_NoneStruct;
}

PyObject* dispatch(const Operator& op, PyObject* const* values, size_t positional, PyObject* keywords) {
  const Object args = owned(tuple_of(positional, [&](size_t at) { return Py_IncRef(values[at]), values[at]; }));
  const Object kwargs = owned(PyDict_New());
  if (!args || !kwargs) return nullptr;
  for (ssize_t at = 0, count = keywords ? PyTuple_Size(keywords) : 0; at < count; ++at) {
    if (PyDict_SetItem(kwargs.get(), PyTuple_GetItem(keywords, at), values[positional + at])) return nullptr;
  }
  return PyObject_Call(op.dispatch, args.get(), kwargs.get());
}

PyObject* call(PyObject* self, PyObject* const* values, ssize_t positional, PyObject* keywords) {
  const Operator& op = *static_cast<const Operator*>(PyLong_AsVoidPtr(self));
  const Object is_plain = owned(PyObject_CallFunctionObjArgs(op.is_thread_plain, nullptr));
  if (!is_plain) return nullptr;  // such as a KeyboardInterrupt
  if (Arguments bound; is_plain.get() == &_Py_TrueStruct && order(op, values, positional, keywords, bound)) {
    if (Frame frame; try_to_run(op, bound, frame)) return finish(op, bound, frame);
  }
  PyErr_Clear();
  return dispatch(op, values, positional, keywords);
}

}  // namespace

// A function that stands for the operator's `dispatch`. That itself, if the operator has no kernel here or PyTorch is
// too old to hand tensors over.
extern "C" __attribute__((visibility("default"))) PyObject* mie_torch_direct(void* described) {
  static PyMethodDef method{"call", call, kPyFastCallWithKeywords, nullptr};
  Operator& op = *static_cast<Operator*>(described);
  const auto found = kernel_table().find(op.name);
  if (found == kernel_table().end() || !torch_tensor_from_pyobject || op.arguments > kMostArguments) {
    Py_IncRef(op.dispatch);
    return op.dispatch;
  }
  op.kernel = found->second;
  const Object self = owned(PyLong_FromVoidPtr(described));
  return self ? PyCFunction_NewEx(&method, self.get(), nullptr) : nullptr;
}

}  // namespace mie_torch::direct
