#pragma once

#include <cstdint>

namespace foveal::test {

/// While it exists, operator new fails once on this thread, after succeeding `spared` times.
class FailingAllocation {
 public:
  explicit FailingAllocation(int64_t spared);
  ~FailingAllocation();

  bool sprung() const { return spared_ < 0; }

 private:
  int64_t spared_;
};

}  // namespace foveal::test
