// generate MODEL TOKEN...: prints the token ids of a reply, with no Python.
#include <foveal/engine.hpp>
#include <iostream>

int main(int count, char** arguments) try {
  if (count < 3) throw std::invalid_argument("usage: generate MODEL TOKEN...");
  foveal::Engine engine(arguments[1]);
  foveal::Generation generation{
      .sampling = engine.info().sampling, .max_tokens = 32, .end_tokens = engine.info().end_tokens};
  for (int index = 2; index < count; ++index)
    generation.prompt.push_back(std::stoll(arguments[index]));
  engine.generate(generation, [](const foveal::Progress& progress) {
    if (progress.token) std::cout << *progress.token << '\n';
    return std::cout.good();  // false cancels
  });
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
