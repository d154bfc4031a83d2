// generate FOLDER TOKEN...: prints the token ids of a reply, with no Python.
#include <foveal/engine.hpp>
#include <iostream>

int main(int count, char** arguments) try {
  if (count < 3) throw std::invalid_argument("usage: generate FOLDER TOKEN...");
  foveal::Engine engine(arguments[1]);
  foveal::Generation generation{
      .sampling = engine.info().sampling, .max_tokens = 32, .end_tokens = engine.info().end_tokens};
  for (int index = 2; index < count; ++index)
    generation.prompt.push_back(std::stoll(arguments[index]));
  engine.submit(generation);
  for (auto report = engine.step(); !report.empty(); report = engine.step()) {
    if (const auto token = report[0].token) std::cout << *token << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
