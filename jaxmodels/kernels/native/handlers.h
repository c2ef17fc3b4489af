// What every handler shares. A handler is what XLA calls: it cuts its work into tasks.
#pragma once

#include "parallel.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using ffi::AnyBuffer;
using ffi::DataType;
using Integers = ffi::Buffer<ffi::S32>;
using Float32s = ffi::Buffer<ffi::F32>;
using Result = ffi::Result<Float32s>;

template <typename T>
const T* data(const AnyBuffer& buffer) {
  return (const T*)buffer.untyped_data();
}

// The size of an axis, counted from the last.
template <typename Buffer>
int64_t size(const Buffer& buffer, int from_end) {
  return buffer.dimensions()[buffer.dimensions().size() - from_end];
}

// What each handler's parameters begin with.
inline auto on_the_pool() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<int32_t>("devices");
}

#define EXPORT_HANDLER(name, parameters)                                             \
  extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* jaxmodels_##name( \
      XLA_FFI_CallFrame*);                                                           \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxmodels_##name, name, parameters)
