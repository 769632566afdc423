package geometry

import "slices"

// The limits of a rule.
const (
	maxDimensions = 12
	maxRanks      = 1 << 26
	maxPrefix     = 256 << 10 // a prefix travels to the home in one control message
	maxPrefixes   = 1 << 22
	maxWraps      = 1 << 20 // boxes that one block's periodic halo is read from
)

func (a *Array) checkGrid() error {
	n := len(a.Global)
	if n == 0 || n > maxDimensions {
		return keyError("global", "has %d dimensions; give 1 to %d", n, maxDimensions)
	}
	if len(a.Grid) != n {
		return keyError("grid", "has %d dimensions but global has %d; give 1 for a dimension that is not split", len(a.Grid), n)
	}
	for d, sites := range a.Global {
		switch {
		case sites < 1:
			return keyError("global", "dimension %d is %d; it must be at least 1", d+1, sites)
		case sites > limit:
			return keyError("global", "dimension %d is too large: the array's size overflows", d+1)
		case a.Grid[d] < 1:
			return keyError("grid", "dimension %d is %d; it must be at least 1", d+1, a.Grid[d])
		case a.Grid[d] > sites:
			return keyError("grid", "is larger than the array: dimension %d has %d blocks but global has only %d sites there", d+1, a.Grid[d], sites)
		}
	}
	var ok bool
	if a.ranks, ok = product(a.Grid...); !ok || a.ranks > maxRanks {
		return keyError("grid", "is too large: the limit is %d ranks", maxRanks)
	}
	return nil
}

func (a *Array) checkCuts() error {
	a.cutStarts = make([][]int64, len(a.Global))
	if a.Cuts != nil && len(a.Cuts) != len(a.Global) {
		return keyError("cuts", "has %d lists but global has %d dimensions; give [] for a dimension that is split as usual", len(a.Cuts), len(a.Global))
	}
	for d, lengths := range a.Cuts {
		if len(lengths) == 0 {
			continue
		}
		if int64(len(lengths)) != a.Grid[d] {
			return keyError("cuts", "dimension %d has %d lengths but grid has %d blocks there", d+1, len(lengths), a.Grid[d])
		}
		var sum int64
		for _, length := range lengths {
			if length < 1 {
				return keyError("cuts", "dimension %d has a length of %d; every block needs at least 1 site", d+1, length)
			}
			if length > a.Global[d]-sum {
				return keyError("cuts", "the lengths of dimension %d add up to more than global's %d", d+1, a.Global[d])
			}
			a.cutStarts[d] = append(a.cutStarts[d], sum)
			sum += length
		}
		if sum != a.Global[d] {
			return keyError("cuts", "the lengths of dimension %d add up to %d but global has %d", d+1, sum, a.Global[d])
		}
	}
	return nil
}

func (a *Array) checkHalo() error {
	n := len(a.Global)
	if a.Halo == nil {
		a.Halo = make([]int64, n)
	}
	if a.Edge == nil {
		a.Edge = make([]Edge, n)
	}
	if len(a.Halo) != n {
		return keyError("halo", "has %d entries but global has %d dimensions; give one for each, 0 where there are no ghost sites", len(a.Halo), n)
	}
	if len(a.Edge) != n {
		return keyError("edge", "has %d entries but global has %d dimensions; give one for all, or one for each", len(a.Edge), n)
	}
	a.shape = slices.Clone(a.Global)
	wraps := int64(1)
	for d, halo := range a.Halo {
		switch {
		case halo < 0:
			return keyError("halo", "dimension %d is %d; it cannot be negative", d+1, halo)
		case halo > limit/2:
			return keyError("halo", "dimension %d is too large: a block's size overflows", d+1)
		case halo == 0:
		case a.Edge[d] == Keep:
			a.shape[d] += 2 * halo
		case a.Edge[d] == Periodic:
			var ok bool
			if wraps, ok = product(wraps, 3+(halo-1)/a.Global[d]*2); !ok || wraps > maxWraps {
				return keyError("halo", "wraps round the array too many times")
			}
		default:
			return keyError("edge", `is needed with a halo and has no default: "periodic" wraps round, "keep" stores the ghost sites at the array's edge`)
		}
	}
	return nil
}

func (a *Array) checkWords() error {
	switch {
	case a.Order != Fortran && a.Order != C:
		return keyError("order", `must be "fortran" or "c"`)
	case a.RankOrder != Fortran && a.RankOrder != C:
		return keyError("rank_order", `must be "fortran" or "c"`)
	case a.Element < 1:
		return keyError("element", "is %d; give the bytes in one site", a.Element)
	case a.Swap != 0 && a.Swap != 2 && a.Swap != 4 && a.Swap != 8:
		return keyError("swap", "is %d; it must be 2, 4 or 8", a.Swap)
	case a.Swap != 0 && a.Element%a.Swap != 0:
		return keyError("swap", "words of %d bytes do not divide an element of %d", a.Swap, a.Element)
	case a.Offset < 0:
		return keyError("offset", "is %d; it cannot be negative", a.Offset)
	case a.Prefix < 0 || a.Prefix > maxPrefix:
		return keyError("prefix", "is %d; it must be from 0 to %d bytes", a.Prefix, maxPrefix)
	case a.Prefix > 0 && a.ranks > maxPrefixes:
		return keyError("prefix", "a description holds the prefixes of %d ranks at most", maxPrefixes)
	case a.Records < 0:
		return keyError("records", "is %d; it cannot be negative", a.Records)
	case a.Subrecord < 1 || a.Subrecord > gfortranSubrecord:
		return keyError("subrecord", "is %d; it must be from 1 to %d bytes", a.Subrecord, gfortranSubrecord)
	}
	return nil
}

func (a *Array) checkSizes() error {
	var ok bool
	if a.payload, ok = product(append(a.Shape(), a.Element)...); !ok {
		return keyError("global", "is too large: with an element of %d bytes the array's size overflows", a.Element)
	}
	if a.Offset > limit {
		return keyError("offset", "is too large: the file's size overflows")
	}
	// All blocks end to end bound every offset in any one of them.
	bodies := a.Element
	for d, sites := range a.Global {
		ghosts := int64(0)
		if ghosts, ok = product(2, a.Halo[d], a.Grid[d]); ok {
			bodies, ok = product(bodies, sites+ghosts)
		}
		if !ok {
			return keyError("halo", "is too large: the size of the blocks overflows")
		}
	}
	if _, ok := product(a.Records, a.ranks, 2*markerSize); !ok {
		return keyError("records", "is too large: the size of the blocks overflows")
	}
	if _, ok := product(bodies/a.Subrecord, 2*markerSize); !ok {
		return keyError("subrecord", "is too small: the size of the blocks overflows")
	}
	return nil
}

// checkRecords checks that every block divides into equal records. The greatest common divisor of all
// blocks' sizes is the product of that of each dimension.
func (a *Array) checkRecords() error {
	if a.Records == 0 {
		return nil
	}
	common := a.Element
	for d, blocks := range a.Grid {
		coords := []int64{0, blocks - 1}
		if a.cutStarts[d] != nil {
			coords = coords[:0]
			for c := range blocks {
				coords = append(coords, c)
			}
		}
		var divisor int64
		for _, c := range coords {
			_, count := a.cut(d, c)
			for rest := count + 2*a.Halo[d]; rest != 0; {
				divisor, rest = rest, divisor%rest
			}
		}
		common *= divisor
	}
	if common%a.Records != 0 {
		return keyError("records", "not every block divides into %d equal records; if each record is a field, add the fields to global as its slowest dimension, with 1 in grid", a.Records)
	}
	return nil
}
