// write_tiny_model FOLDER: for the examples to run on.
#include "engine/tiny_model.hpp"

int main(int count, char** arguments) try {
  if (count != 2) return 1;
  foveal::test::TinyFiles{arguments[1]}.write();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
