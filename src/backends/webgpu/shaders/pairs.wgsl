// How rotary embedding pairs the features of a vector of `size`.

struct Pairing {
  pairs: vec4u,
  partners: vec4u,
  signs: vec4f,  // a feature becomes cosine * itself + sign * sine * its partner
}

fn pairing(quad: u32, size: u32) -> Pairing {
  let features = min(4u * quad + FOUR, vec4u(size - 1u));
  if INTERLEAVED {
    return Pairing(features / 2u, features ^ vec4u(1u), vec4f(-1.0, 1.0, -1.0, 1.0));
  }
  let second = features >= vec4u(size / 2u);
  let pairs = select(features, features - size / 2u, second);
  return Pairing(pairs, select(pairs + size / 2u, pairs, second),
                 select(vec4f(-1.0), vec4f(1.0), second));
}
