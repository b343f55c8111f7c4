// The functions of core/dynamic8.h, on vectors, with the same bits.

#include "core/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {

template <bool Signed>
class VectorMap {
 public:
  HWY_INLINE VectorMap()
      : widths_(kDynamicMap<Signed>.widths),
        inverse_widths_(kDynamicMap<Signed>.inverse_widths),
        borders_(kDynamicMap<Signed>.borders) {}

  HWY_INLINE Vector levels(const uint8_t* codes) const {
    const Integers offset = hn::PromoteTo(kIntegers, hn::LoadU(kBytes, codes)) - whole(Map::kZero);
    const Integers distance = Signed ? hn::Abs(offset) : offset;
    const Integers bits =
        bits_of(hn::ConvertTo(kFloats, distance + distance + whole(2 * Map::kFirstOrdinal + 1)));
    const Vector fraction = from_bits(hn::Or(hn::And(bits, whole(0x7fffff)), whole(0x3f800000)));
    const Integers decade = hn::ShiftRight<23>(bits) - whole(127 + Map::kSplit);
    const Vector magnitude = hn::IfThenZeroElse(
        hn::RebindMask(kFloats, distance == whole(0)),
        hn::Min((fraction - broadcast(Map::kOffset)) * widths_[hn::And(decade, whole(7))], broadcast(1)));
    return Signed ? hn::CopySignToAbs(magnitude, from_bits(offset)) : magnitude;
  }

  HWY_INLINE void encode(Vector value, Vector inverse, uint8_t* codes) const {
    const Vector x = hn::Abs(value) * inverse;
    const Integers guess = hn::ShiftRight<Map::kGuessUnit>(
        hn::ShiftRight<23>(bits_of(x)) * whole(Map::kGuessSlope) - whole(Map::kGuessIntercept));
    const Integers border = hn::Max(guess, whole(0));
    const Integers decade = hn::IfThenElse(as_integers(x < borders_[border]), border - whole(1), border);
    const Vector share = x * inverse_widths_[hn::And(decade, whole(7))];
    const Vector fraction =
        hn::Clamp(share, broadcast(Map::kLeastShare), broadcast(Map::kMostShare)) + broadcast(Map::kOffset);
    const Integers exponent = hn::ShiftLeft<23>(decade + whole(Map::kSplit - 1));
    const Integers ordinal = hn::ConvertTo(kIntegers, from_bits(bits_of(fraction) + exponent));
    const Integers code =
        Signed ? hn::IfThenElse(as_integers(value < zeros()), whole(Map::kZero) - ordinal,
                                whole(Map::kZero) + ordinal)
               : hn::Max(ordinal - whole(1), hn::IfThenElseZero(as_integers(value > zeros()), whole(1)));
    hn::StoreU(hn::DemoteTo(kBytes, code), kBytes, codes);  // which saturates, for want of a level -1
  }

 private:
  using Map = DynamicMap<Signed>;
  using Integers = hn::Vec<hn::RebindToSigned<Floats>>;
  static constexpr hn::RebindToSigned<Floats> kIntegers{};
  static constexpr hn::Rebind<uint8_t, Floats> kBytes{};

  // In a register, where one has room for it.
  struct Table {
    HWY_INLINE explicit Table(const float* entries)
        : entries(entries), held(load(entries, std::min<int64_t>(kLanes, Map::kDecades))) {}

    HWY_INLINE Vector operator[](Integers indices) const {
      if constexpr (kLanes >= Map::kDecades) {
        return hn::TableLookupLanes(held, hn::IndicesFromVec(kFloats, indices));
      } else {
        return hn::GatherIndex(kFloats, entries, indices);
      }
    }

    const float* entries;
    Vector held;
  };

  static HWY_INLINE Integers whole(int value) { return hn::Set(kIntegers, value); }
  static HWY_INLINE Integers bits_of(Vector value) { return hn::BitCast(kIntegers, value); }
  static HWY_INLINE Vector from_bits(Integers bits) { return hn::BitCast(kFloats, bits); }
  static HWY_INLINE auto as_integers(hn::Mask<Floats> mask) { return hn::RebindMask(kIntegers, mask); }

  Table widths_, inverse_widths_, borders_;
};

}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
