// Replaces Paddle's CPU kernels with ones that, given large tensors of floats, only allocate their results.
//
// Kernels have many signatures. On x86-64 Linux, every one of them can be called as `Function` below: integers and
// pointers come in six registers and then on the stack, and floats in eight registers of their own.
#include <dlfcn.h>
#include <link.h>
#include <malloc.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <utility>

#include "paddle/phi/api/include/tensor.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/device_context.h"
#include "paddle/phi/core/kernel_factory.h"

namespace {

using phi::DataType;
using phi::DenseTensor;
using Word = uint64_t;

struct Stack {
  Word words[48];
};
using Function = void (*)(Word, Word, Word, Word, Word, Word, double, double, double, double, double, double, double,
                          double, Stack);

struct Arguments {
  Word registers[6];
  double floats[8];
  const Stack* stack;

  Word at(size_t index) const { return index < 6 ? registers[index] : stack->words[index - 6]; }
  template <typename T>
  T* pointer(size_t index) const { return reinterpret_cast<T*>(at(index)); }
};

// Does a function's work in its place, and says whether it has.
using StandIn = std::function<bool(const Arguments&)>;

// A kernel's first argument is the device. Then come its inputs, attributes and outputs.
struct Signature {
  std::vector<std::type_index> inputs, outputs;
  size_t first_output;
  bool gives_true;
};

constexpr int kMostReplaced = 3072;
std::deque<std::pair<StandIn, Function>> replaced;
int64_t most_real_elements;

bool IsFloat(DataType dtype) {
  return dtype == DataType::FLOAT32 || dtype == DataType::FLOAT16 || dtype == DataType::BFLOAT16 ||
         dtype == DataType::FLOAT64;
}

bool IsHollow(const DenseTensor* tensor) {
  return tensor && IsFloat(tensor->dtype()) && tensor->numel() > most_real_elements;
}

bool HasHollowInput(const Signature& kernel, const Arguments& arguments) {
  using Many = std::vector<const DenseTensor*>;
  for (size_t at = 0; at < kernel.inputs.size(); ++at) {
    const std::type_index type = kernel.inputs[at];
    const Many* many = nullptr;
    if (type == typeid(const DenseTensor&)) {
      if (IsHollow(arguments.pointer<DenseTensor>(at + 1))) return true;
    } else if (type == typeid(const paddle::optional<DenseTensor>&)) {
      if (IsHollow(arguments.pointer<paddle::optional<DenseTensor>>(at + 1)->get_ptr())) return true;
    } else if (type == typeid(const Many&)) {
      many = arguments.pointer<Many>(at + 1);
    } else if (type == typeid(const paddle::optional<Many>&)) {
      many = arguments.pointer<paddle::optional<Many>>(at + 1)->get_ptr();
    }
    if (many && std::any_of(many->begin(), many->end(), IsHollow)) return true;
  }
  return false;
}

std::vector<DenseTensor*> Outputs(const Signature& kernel, const Arguments& arguments) {
  std::vector<DenseTensor*> outputs;
  for (size_t at = 0; at < kernel.outputs.size(); ++at) {
    if (kernel.outputs[at] == typeid(DenseTensor*)) {
      outputs.push_back(arguments.pointer<DenseTensor>(kernel.first_output + at));
    } else {
      const auto* many = arguments.pointer<std::vector<DenseTensor*>>(kernel.first_output + at);
      outputs.insert(outputs.end(), many->begin(), many->end());
    }
  }
  outputs.erase(std::remove(outputs.begin(), outputs.end(), nullptr), outputs.end());
  return outputs;
}

// Ones pass a script's tests for a loss that is finite and a count that is not 0. An index of 0 is always in range.
void Fill(DenseTensor* tensor, void* data, bool gives_true) {
  const int64_t count = tensor->numel();
  switch (tensor->dtype()) {
    case DataType::FLOAT32: std::fill_n(static_cast<float*>(data), count, 1.0f); break;
    case DataType::FLOAT64: std::fill_n(static_cast<double*>(data), count, 1.0); break;
    case DataType::FLOAT16: std::fill_n(static_cast<uint16_t*>(data), count, 0x3C00); break;
    case DataType::BFLOAT16: std::fill_n(static_cast<uint16_t*>(data), count, 0x3F80); break;
    default: std::memset(data, gives_true, count * phi::SizeOf(tensor->dtype()));
  }
}

void Allocate(const Signature& kernel, const Arguments& arguments) {
  const std::vector<DenseTensor*> outputs = Outputs(kernel, arguments);
  for (DenseTensor* output : outputs) {
    if (output->dtype() == DataType::UNDEFINED || output->numel() < 0) continue;
    const bool is_new = !output->initialized();
    void* data = arguments.pointer<phi::DeviceContext>(0)->Alloc(output, output->dtype());
    const bool is_large_mask = output->numel() > most_real_elements && output != outputs[0] &&
                               phi::SizeOf(output->dtype()) == 1;
    if (is_new && data && !IsHollow(output) && !is_large_mask) Fill(output, data, kernel.gives_true);
  }
}

bool AllocatesIfLarge(const Signature& kernel, const Arguments& arguments) {
  const std::vector<DenseTensor*> outputs = Outputs(kernel, arguments);
  // The shapes of some results depend on values, so that only the real kernel knows them.
  if (!outputs.empty() && outputs[0]->numel() < 0) return false;
  if (!HasHollowInput(kernel, arguments) && std::none_of(outputs.begin(), outputs.end(), IsHollow)) return false;
  Allocate(kernel, arguments);
  return true;
}

void Run(int index, const Arguments& arguments) {
  const auto& [stand_in, real] = replaced[index];
  if (stand_in(arguments)) return;
  const Word* r = arguments.registers;
  const double* f = arguments.floats;
  real(r[0], r[1], r[2], r[3], r[4], r[5], f[0], f[1], f[2], f[3], f[4], f[5], f[6], f[7], *arguments.stack);
}

// A kernel is not told which one it is, so each gets an entry point of its own.
template <int Index>
void Enter(Word r0, Word r1, Word r2, Word r3, Word r4, Word r5, double f0, double f1, double f2, double f3, double f4,
           double f5, double f6, double f7, Stack stack) {
  Run(Index, {{r0, r1, r2, r3, r4, r5}, {f0, f1, f2, f3, f4, f5, f6, f7}, &stack});
}

template <int... Index>
constexpr std::array<Function, sizeof...(Index)> EntryPoints(std::integer_sequence<int, Index...>) {
  return {&Enter<Index>...};
}

void* Replace(void* real, StandIn stand_in) {
  static constexpr auto entry_points = EntryPoints(std::make_integer_sequence<int, kMostReplaced>());
  replaced.emplace_back(std::move(stand_in), reinterpret_cast<Function>(real));
  return reinterpret_cast<void*>(entry_points.at(replaced.size() - 1));
}

// False for a kernel whose arguments cannot be told apart here. It stays as it is.
bool Describe(const std::string& name, const phi::Kernel& kernel, Signature* described) {
  const phi::KernelArgsDef& arguments = kernel.args_def();
  described->first_output = 1 + arguments.input_defs().size();
  described->gives_true = name == "all" || name == "isfinite" || name == "allclose" || name == "equal_all";
  for (const auto& input : arguments.input_defs()) described->inputs.push_back(input.type_index);
  int floats = 0;
  for (const auto& attribute : arguments.attribute_defs()) {
    const auto type = attribute.type_index;
    if (type == phi::AttributeType::PLACE) return false;
    const bool is_float = type == phi::AttributeType::FLOAT32 || type == phi::AttributeType::FLOAT64;
    described->first_output += !is_float || ++floats > 8;
  }
  for (const auto& output : arguments.output_defs()) {
    if (output.type_index != typeid(DenseTensor*) && output.type_index != typeid(std::vector<DenseTensor*>)) return false;
    described->outputs.push_back(output.type_index);
  }
  return kernel.variadic_fn_ != nullptr && name != "shape" && name != "shape64" && name != "numel";
}

void ReplaceKernels(const std::string& name, phi::KernelKeyMap& kernels) {
  const auto key_of = [](DataType dtype) { return phi::KernelKey(phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, dtype); };
  Signature described{};
  const auto single = kernels.find(key_of(DataType::FLOAT32));
  if (single == kernels.end() || !Describe(name, single->second, &described)) return;
  const phi::Kernel model = single->second;
  // A kernel for integers may give floats.
  const bool converts = name == "cast" || name == "one_hot" || name == "where";
  for (auto& [key, kernel] : kernels) {
    const bool is_wanted = converts || (IsFloat(key.dtype()) && key.dtype() != DataType::FLOAT64);
    if (key.backend() == phi::Backend::CPU && key.layout() == phi::DataLayout::ALL_LAYOUT && is_wanted) {
      kernel.variadic_fn_ =
          Replace(kernel.variadic_fn_, [=](const Arguments& given) { return AllocatesIfLarge(described, given); });
    }
  }
  // Half precision has kernels only on GPUs, so here it never has values.
  void* only_allocates = Replace(nullptr, [=](const Arguments& given) {
    Allocate(described, given);
    return true;
  });
  for (DataType half : {DataType::FLOAT16, DataType::BFLOAT16}) {
    phi::Kernel added = model;
    added.variadic_fn_ = only_allocates;
    for (auto& input : added.mutable_args_def()->input_defs()) {
      if (input.dtype == DataType::FLOAT32) input.dtype = half;
    }
    kernels.emplace(key_of(half), added);
  }
}

constexpr uintptr_t kPage = 4096;

// Pages that were never touched hold zeros. So do the target's once they are given back, with no copy made.
void* CopyTouchedPages(void* target, const void* source, size_t size) {
  if (size < 16 * kPage) return std::memcpy(target, source, size);
  const size_t head = -reinterpret_cast<uintptr_t>(target) % kPage + kPage;
  const size_t middle = (size - head) / kPage * kPage - kPage;
  char* to = static_cast<char*>(target);
  const char* from = static_cast<const char*>(source);
  const uintptr_t first = reinterpret_cast<uintptr_t>(from + head) / kPage * kPage;
  std::vector<unsigned char> touched(middle / kPage + 1);
  if (mincore(reinterpret_cast<void*>(first), touched.size() * kPage, touched.data()) ||
      2 * std::count_if(touched.begin(), touched.end(), [](int page) { return page & 1; }) > touched.size() ||
      madvise(to + head, middle, MADV_DONTNEED)) {
    return std::memcpy(target, source, size);
  }
  std::memcpy(to, from, head);
  std::memcpy(to + head + middle, from + head + middle, size - head - middle);
  for (size_t page = 0; page < touched.size(); ++page) {
    const size_t offset = first + page * kPage - reinterpret_cast<uintptr_t>(from);
    if (touched[page] & 1) std::memcpy(to + offset, from + offset, kPage);
  }
  return target;
}

// Paddle calls a few kernels directly, and not through its table: to make a view contiguous or write through one, to
// add to a parameter's gradient, and to fill with zeros. Those calls are redirected in the dynamic linker's table.
StandIn StandInFor(const std::string& symbol) {
  const auto starts = [&](const char* start) { return symbol.rfind(start, 0) == 0; };
  if (starts("_ZN3phi16ContiguousKernelI") && symbol.find("CPUContext") != std::string::npos) {
    return [](const Arguments& given) {
      const DenseTensor* view = given.pointer<DenseTensor>(1);
      if (!IsHollow(view)) return false;
      const phi::DenseTensorMeta contiguous(view->dtype(), view->dims(), view->layout());
      given.pointer<DenseTensor>(2)->set_meta(contiguous);
      given.pointer<phi::DeviceContext>(0)->Alloc(given.pointer<DenseTensor>(2), view->dtype());
      return true;
    };
  }
  if (starts("_ZN3phi17StridedTensorCopyI")) {
    return [](const Arguments& given) { return IsHollow(given.pointer<DenseTensor>(0)); };
  }
  if (starts("_ZN6paddle10imperative9TensorAddINS_6TensorE")) {
    return [](const Arguments& given) {
      return IsHollow(dynamic_cast<const DenseTensor*>(given.pointer<paddle::Tensor>(0)->impl().get()));
    };
  }
  if (symbol == "_ZN3phi5funcs12set_constantERKNS_13DeviceContextEPNS_11DenseTensorEf") {
    return [](const Arguments& given) { return IsHollow(given.pointer<DenseTensor>(1)); };
  }
  if (starts("_ZN3phi5funcs11SetConstantINS_10CPUContextE") && symbol.find("EclE") != std::string::npos) {
    return [](const Arguments& given) { return IsHollow(given.pointer<DenseTensor>(2)); };
  }
  return nullptr;
}

void* InPlaceOf(const std::string& symbol, void* library) {
  if (symbol == "memcpy") return reinterpret_cast<void*>(&CopyTouchedPages);
  const StandIn stand_in = StandInFor(symbol);
  void* real = stand_in ? dlsym(library, symbol.c_str()) : nullptr;
  return real ? Replace(real, stand_in) : nullptr;
}

void RedirectCalls(const char* path) {
  void* library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
  link_map* loaded = nullptr;
  if (!library || dlinfo(library, RTLD_DI_LINKMAP, &loaded)) return;
  std::map<ElfW(Sxword), ElfW(Addr)> entries;
  for (const ElfW(Dyn)* entry = loaded->l_ld; entry->d_tag != DT_NULL; ++entry) entries[entry->d_tag] = entry->d_un.d_ptr;
  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(entries[DT_SYMTAB]);
  const auto* names = reinterpret_cast<const char*>(entries[DT_STRTAB]);
  const auto* calls = reinterpret_cast<const ElfW(Rela)*>(entries[DT_JMPREL]);
  for (size_t at = 0; at < entries[DT_PLTRELSZ] / sizeof(*calls); ++at) {
    if (void* replacement = InPlaceOf(names + symbols[ELF64_R_SYM(calls[at].r_info)].st_name, library)) {
      const uintptr_t slot = loaded->l_addr + calls[at].r_offset;
      mprotect(reinterpret_cast<void*>(slot / kPage * kPage), kPage, PROT_READ | PROT_WRITE);
      *reinterpret_cast<void**>(slot) = replacement;
    }
  }
}

}  // namespace

// `libraries` are the paths of Paddle's own, and end with a null pointer.
extern "C" void make_kernels_hollow(int64_t most_real, const char* const* libraries) {
  most_real_elements = most_real;
  // Each large tensor gets pages of its own that nothing has touched.
  mallopt(M_MMAP_THRESHOLD, most_real * sizeof(float));
  mallopt(M_MMAP_MAX, INT32_MAX);
  prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
  for (auto& [name, kernels] : phi::KernelFactory::Instance().kernels()) ReplaceKernels(name, kernels);
  for (; *libraries; ++libraries) RedirectCalls(*libraries);
}
