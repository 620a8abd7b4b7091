#include "base/packages.h"

#include <cstdlib>
#include <fstream>
#include <sstream>

namespace standin {
namespace {

std::string variable(const char* name) { return std::getenv(name) ? std::getenv(name) : ""; }

}  // namespace

std::vector<std::string> package_folders() {
  std::vector<std::string> folders;
  std::istringstream custom(variable("ASCEND_CUSTOM_OPP_PATH"));
  for (std::string folder; std::getline(custom, folder, ':');) folders.push_back(folder);
  const std::string vendors = variable("ASCEND_OPP_PATH") + "/vendors/";
  std::ifstream config(vendors + "config.ini");
  std::string line;
  std::getline(config, line);
  std::istringstream priority(line.substr(line.find('=') + 1));
  for (std::string vendor; std::getline(priority, vendor, ',');) folders.push_back(vendors + vendor);
  return folders;
}

std::string package_with_kernel(const std::string& type) {
  for (const std::string& folder : package_folders()) {
    if (std::string label; std::ifstream(folder + "/op_impl/" + type) >> label) return label;
  }
  return "";
}

}  // namespace standin
