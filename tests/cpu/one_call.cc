// Makes one call of a kernel in XLA's stead, so that an emulator need not run Python.
//
// The arguments are the kernel's name, and then any number of these:
//   in TYPE RANK SIZES...    an operand, which is read from standard input
//   out TYPE RANK SIZES...   a result, which is written to standard output
//   set TYPE NAME VALUE      an attribute, in the order of the names

#include <cstdio>
#include <map>
#include <string>

#include "kernels.cc"

template <typename Item>
Item* Kept(Item item) {
  return new Item(item);
}

int64_t BytesOf(const void* buffer) {
  return ffi::AnyBuffer(static_cast<const XLA_FFI_Buffer*>(buffer)).size_bytes();
}

int main(int, char** word) {
  const std::map<std::string, XLA_FFI_Handler*> kernels = {
      {"attention", ddtree_attention}, {"heads", ddtree_heads},     {"norm", ddtree_norm},
      {"packed", ddtree_packed},       {"top_k", ddtree_top_k},
  };
  const std::map<std::string, XLA_FFI_DataType> types = {
      {"bool", XLA_FFI_DataType_PRED},   {"int8", XLA_FFI_DataType_S8},
      {"int32", XLA_FFI_DataType_S32},   {"bfloat16", XLA_FFI_DataType_BF16},
      {"float32", XLA_FFI_DataType_F32}, {"uint8", XLA_FFI_DataType_U8},
  };
  XLA_FFI_Handler* kernel = kernels.at(*++word);
  std::vector<void*> operands, results, values;
  std::vector<XLA_FFI_ByteSpan*> names;
  while (*++word) {
    const std::string role = *word;
    const XLA_FFI_DataType type = types.at(*++word);
    if (role == "set") {
      const char* name = *++word;
      const float number = std::stof(*++word);
      void* value = type == XLA_FFI_DataType_PRED ? (void*)Kept(number != 0) : Kept(number);
      if (type == XLA_FFI_DataType_S32) value = Kept(int32_t(number));
      names.push_back(Kept(XLA_FFI_ByteSpan{name, std::strlen(name)}));
      values.push_back(Kept(XLA_FFI_Scalar{type, value}));
      continue;
    }
    const int rank = std::stoi(*++word);
    auto* buffer = Kept(XLA_FFI_Buffer{XLA_FFI_Buffer_STRUCT_SIZE, {}, type, {}, rank});
    buffer->dims = new int64_t[rank];
    for (int axis = 0; axis < rank; ++axis) buffer->dims[axis] = std::stoll(*++word);
    buffer->data = new char[BytesOf(buffer)];
    if (role == "in") std::fread(buffer->data, 1, BytesOf(buffer), stdin);
    (role == "in" ? operands : results).push_back(buffer);
  }

  XLA_FFI_Api api = {XLA_FFI_Api_STRUCT_SIZE};
  api.XLA_FFI_ThreadPool_NumThreads = [](auto* request) -> XLA_FFI_Error* {
    *request->num_threads = 2;
    return nullptr;
  };
  api.XLA_FFI_ThreadPool_Schedule = [](auto* request) -> XLA_FFI_Error* {
    std::thread(request->task, request->data).detach();
    return nullptr;
  };
  std::vector operand_kinds(operands.size(), XLA_FFI_ArgType_BUFFER);
  std::vector result_kinds(results.size(), XLA_FFI_RetType_BUFFER);
  std::vector value_kinds(values.size(), XLA_FFI_AttrType_SCALAR);
  const int64_t counts[] = {int64_t(operands.size()), int64_t(results.size()),
                            int64_t(values.size())};
  XLA_FFI_CallFrame frame = {XLA_FFI_CallFrame_STRUCT_SIZE, {}, &api};
  frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
  frame.args = {XLA_FFI_Args_STRUCT_SIZE, {}, counts[0], operand_kinds.data(), operands.data()};
  frame.rets = {XLA_FFI_Rets_STRUCT_SIZE, {}, counts[1], result_kinds.data(), results.data()};
  frame.attrs = {XLA_FFI_Attrs_STRUCT_SIZE, {},           counts[2],
                 value_kinds.data(),        names.data(), values.data()};
  if (kernel(&frame)) return 1;
  for (void* result : results) {
    std::fwrite(static_cast<XLA_FFI_Buffer*>(result)->data, 1, BytesOf(result), stdout);
  }
}
