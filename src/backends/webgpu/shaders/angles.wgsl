// Rotary embedding at any position. With no float64, angles are fractions of a turn in fixed point,
// which wrap by themselves. The table has 64 bits of a turn per position for each pair.

fn high_product(a: vec4u, b: u32) -> vec4u {
  let high = a >> vec4u(16u);
  return high * (b >> 16u) + ((high * (b & 0xffffu)) >> vec4u(16u))
         + (((a & vec4u(0xffffu)) * (b >> 16u)) >> vec4u(16u));
}

/// `position` is its low word and its high one. The built-in sine is only good to 2^-11.
fn rotate(own: vec4f, partners: vec4f, paired: Pairing, position: vec2u) -> vec4f {
  let low = table_words(given.frequencies + 2u * paired.pairs);
  let high = table_words(given.frequencies + 2u * paired.pairs + 1u);
  let turns = high * position.x + high_product(low, position.x) + low * position.y;
  let quarters = (turns + (1u << 29u)) >> vec4u(30u);
  let x = vec4f(bitcast<vec4i>(turns - (quarters << vec4u(30u)))) * 1.4629180792671596e-9;
  let y = x * x;
  let odd = x + x * y * ((-1.9515295891e-4 * y + 8.3321608736e-3) * y - 1.6666654611e-1);
  let even = 1.0 + y * (((2.443315711e-5 * y - 1.388731625e-3) * y + 4.166664568e-2) * y - 0.5);
  let swapped = (quarters & vec4u(1u)) != vec4u();
  let sines = select(odd, even, swapped) * paired.signs;
  let turned = select(even, -odd, swapped) * own + sines * partners;
  return select(turned, -turned, quarters >= vec4u(2u));
}
