// What the packages' tiling imports from CANN's other libraries: the chip's figures, logging and a few containers.
// These take the `std::string` of before C++11, as the packages were built with it.
#define _GLIBCXX_USE_CXX11_ABI 0

#include <algorithm>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <map>
#include <memory>
#include <numeric>
#include <string>
#include <string_view>
#include <vector>

#include "wrappers.h"

using makers::cube_cores;
using makers::kErrorLevel;

extern "C" {

int CheckLogLevel(int, int level) { return level == kErrorLevel; }
int AlogCheckDebugLevel(int, int level) { return level == kErrorLevel; }

void DlogRecord(int, int level, const char* format, ...) {
  if (level != kErrorLevel) return;
  REPORT_FORMATTED(format);
}

void AlogRecord(int, int, int level, const char* format, ...) {
  if (level != kErrorLevel) return;
  REPORT_FORMATTED(format);
}

int memcpy_s(void* to, size_t capacity, const void* from, size_t size) {
  if (size <= capacity) std::memcpy(to, from, size);
  return size > capacity;
}

int memset_s(void* to, size_t capacity, int byte, size_t size) {
  std::memset(to, byte, std::min(size, capacity));
  return size > capacity;
}

int strcpy_s(char* to, size_t capacity, const char* from) {
  return memcpy_s(to, capacity, from, std::strlen(from) + 1);
}

int vsnprintf_s(char* to, size_t capacity, size_t, const char* format, va_list arguments) {
  return vsnprintf(to, capacity, format, arguments);
}
}

void NnopbaseOpLogE(int, const char* text) { makers::report(text); }

namespace error_message {

int ReportInnerErrMsg(const char*, const char*, unsigned, const char*, const char* format, ...) {
  REPORT_FORMATTED(format);
  return 0;
}

int ReportPredefinedErrMsg(const char*, const std::vector<const char*>&, const std::vector<const char*>& values) {
  std::ranges::for_each(values, makers::report);
  return 0;
}

}  // namespace error_message

// The figures are those of an Ascend 910B3. An A3 has the same cores, and more of them.
namespace fe {

enum class LocalMemType {};

struct PlatFormInfos {
  uint32_t GetCoreNum() const;
  void SetCoreNumByCoreType(const std::string&);
  void GetLocalMemSize(const LocalMemType& type, uint64_t& bytes);
  bool GetPlatformRes(const std::string& section, const std::string& key, std::string& value);
  bool GetPlatformResWithLock(const std::string& section, const std::string& key, std::string& value);
};

uint32_t PlatFormInfos::GetCoreNum() const { return cube_cores(); }
void PlatFormInfos::SetCoreNumByCoreType(const std::string&) {}

void PlatFormInfos::GetLocalMemSize(const LocalMemType& type, uint64_t& bytes) {
  // L0A, L0B, L0C, L1, L2, the unified buffer, and main memory.
  constexpr uint64_t kSizes[] = {65536, 65536, 131072, 524032, 192 << 20, 196352, uint64_t{64} << 30};
  const auto index = static_cast<size_t>(type);
  bytes = index < std::size(kSizes) ? kSizes[index] : 0;
}

bool PlatFormInfos::GetPlatformRes(const std::string&, const std::string& key, std::string& value) {
  const std::map<std::string, std::string> figures{
      {"Short_SoC_version", makers::is_a3() ? "Ascend910_93" : "Ascend910B"},
      {"SoC_version", makers::soc_name()},
      {"NpuArch", "2201"},
      {"ai_core_cnt", std::to_string(cube_cores())},
      {"cube_core_cnt", std::to_string(cube_cores())},
      {"vector_core_cnt", std::to_string(2 * cube_cores())},
      {"core_type_list", "CubeCore,VectorCore"},
      {"bt_size", "1024"},
      {"fb0_size", "2048"},
      {"cube_freq", "1800"},
      {"ubblock_size", "32"}};
  const auto found = figures.find(key);
  if (found != figures.end()) value = found->second;
  return found != figures.end();
}

bool PlatFormInfos::GetPlatformResWithLock(const std::string& section, const std::string& key, std::string& value) {
  return GetPlatformRes(section, key, value);
}

}  // namespace fe

namespace gert {

/// tiling.cpp lays it out.
struct RuntimeAttrs {
  size_t count, reserved[5];

  size_t GetAttrNum() const;
  const void* GetPointerByIndex(size_t index) const;
};

size_t RuntimeAttrs::GetAttrNum() const { return count; }

const void* RuntimeAttrs::GetPointerByIndex(size_t index) const {
  const auto* offsets = reinterpret_cast<const size_t*>(this + 1);
  return index < count ? reinterpret_cast<const char*>(this) + offsets[index] : nullptr;
}

}  // namespace gert

namespace ge {

enum DataType {};

struct AscendString {
  std::shared_ptr<std::string> text;

  AscendString(const char* characters);
  const char* GetString() const;
  size_t Hash() const;
  bool operator<(const AscendString& other) const;
  bool operator==(const AscendString& other) const;
};

AscendString::AscendString(const char* characters)
    : text(std::make_shared<std::string>(characters ? characters : "")) {}
const char* AscendString::GetString() const { return text ? text->c_str() : ""; }
size_t AscendString::Hash() const { return std::hash<std::string_view>()(GetString()); }
bool AscendString::operator<(const AscendString& other) const {
  return std::strcmp(GetString(), other.GetString()) < 0;
}
bool AscendString::operator==(const AscendString& other) const { return !std::strcmp(GetString(), other.GetString()); }

struct Shape {
  std::shared_ptr<std::vector<int64_t>> sizes;

  Shape(const std::vector<int64_t>& values);
  size_t GetDimNum() const;
  int64_t GetDim(size_t axis) const;
  std::vector<int64_t> GetDims() const;
  int64_t GetShapeSize() const;
};

Shape::Shape(const std::vector<int64_t>& values) : sizes(std::make_shared<std::vector<int64_t>>(values)) {}
size_t Shape::GetDimNum() const { return sizes->size(); }
int64_t Shape::GetDim(size_t axis) const { return axis < sizes->size() ? (*sizes)[axis] : 0; }
std::vector<int64_t> Shape::GetDims() const { return *sizes; }

int64_t Shape::GetShapeSize() const {
  return std::accumulate(sizes->begin(), sizes->end(), int64_t{!sizes->empty()}, std::multiplies());
}

}  // namespace ge

namespace op {
int ToAclDataType(ge::DataType dtype) { return dtype; }
}  // namespace op

namespace optiling {

/// The base of the structs that a tiling hands to its kernel. A nested one borrows part of its parent's bytes.
struct TilingDef {
  std::vector<int> fields;
  uint8_t* data;
  size_t size;
  const char* name;
  std::vector<std::pair<TilingDef*, size_t>> nested;
  size_t nested_size;
  bool is_borrowed;

  void InitData();
  void SetDataPtr(void* bytes);
  void SaveToBuffer(void* to, size_t capacity);
  size_t GetDataSize() const;
  void CheckAlignAndGenPlaceHolder(const char*, size_t alignment);
  void GeLogError(const std::string& text) const;
};

void TilingDef::InitData() {
  SetDataPtr(new uint8_t[size]());
  is_borrowed = false;
}

void TilingDef::SetDataPtr(void* bytes) {
  data = static_cast<uint8_t*>(bytes);
  is_borrowed = true;
  for (const auto& [part, offset] : nested) part->SetDataPtr(data + offset);
}

void TilingDef::SaveToBuffer(void* to, size_t capacity) {
  if (!is_borrowed) memcpy_s(to, capacity, data, size);
}

size_t TilingDef::GetDataSize() const { return size; }

void TilingDef::CheckAlignAndGenPlaceHolder(const char*, size_t alignment) {
  size = (size + alignment - 1) / alignment * alignment;
}

void TilingDef::GeLogError(const std::string& text) const { makers::report(text.c_str()); }

// Registries that only the kernel compiler reads.
struct CTilingDataClassFactory {
  static CTilingDataClassFactory& GetInstance();
  void RegisterTilingData(const char*, std::shared_ptr<TilingDef> (*)());
};

CTilingDataClassFactory& CTilingDataClassFactory::GetInstance() {
  static CTilingDataClassFactory factory;
  return factory;
}

void CTilingDataClassFactory::RegisterTilingData(const char*, std::shared_ptr<TilingDef> (*)()) {}

struct TilingDataStructBase {
  uint32_t RecordTilingStruct(const char*, const char*, uint32_t);
};

uint32_t TilingDataStructBase::RecordTilingStruct(const char*, const char*, uint32_t) { return 0; }

}  // namespace optiling
