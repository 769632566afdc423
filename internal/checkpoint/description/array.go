package description

import (
	"bytes"
	"errors"
	"fmt"
	"slices"

	"github.com/lexfs/lexfs/internal/checkpoint/geometry"
	"github.com/lexfs/lexfs/internal/layout"
)

// New describes the file of an array. If the rule has a prefix, prefixes holds each rank's.
func New(a *geometry.Array, sum Checksum, prefixes [][]byte) *Description {
	d := &Description{
		Global: a.Shape(), Order: string(a.Order), Element: a.Element, Offset: a.Offset, Checksum: sum,
		Grid: a.Grid, RankOrder: string(a.RankOrder), Cuts: explicitCuts(a),
	}
	if a.Prefix > 0 {
		if d.Prefixes = prefixes; len(prefixes) > 1 && allEqual(prefixes) {
			d.Prefixes = prefixes[:1]
		}
	}
	return d
}

// Prefix returns a rank's own header, under a rule that Agree has accepted. A nil description has none.
func (d *Description) Prefix(rank int64) []byte {
	switch {
	case d == nil || len(d.Prefixes) == 0:
		return nil
	case rank < int64(len(d.Prefixes)):
		return d.Prefixes[rank]
	}
	return d.Prefixes[0]
}

// Agree returns why the blocks of a rule cannot be read from a file of the given size and description.
// The description is nil for a file that has none.
func (d *Description) Agree(a *geometry.Array, portable bool, size int64) error {
	if d != nil {
		for _, key := range []struct {
			name       string
			rule, file any
		}{
			{"global (with any kept edges)", a.Shape(), d.Global},
			{"order", a.Order, d.Order},
			{"element", a.Element, d.Element},
			{"offset", a.Offset, d.Offset},
		} {
			if fmt.Sprint(key.rule) != fmt.Sprint(key.file) {
				return fmt.Errorf("%s is %v in the rule but %v in the file's description; correct the rule", key.name, key.rule, key.file)
			}
		}
		if size != d.Size() {
			return fmt.Errorf("the file's size is %d bytes but its description says %d, so it is damaged; use an older checkpoint", size, d.Size())
		}
	}
	if size != a.FileSize() {
		return fmt.Errorf("the file's size is %d bytes but the rule makes it %d; check global, element, offset and edge", size, a.FileSize())
	}
	return d.agreeOnPrefixes(a, portable)
}

func (d *Description) agreeOnPrefixes(a *geometry.Array, portable bool) error {
	stored := int64(len(d.Prefix(0)))
	switch {
	case d == nil && a.Prefix > 0:
		return errors.New("the rule has a prefix, but the file has no description, where prefixes are kept; copy it with the file")
	case stored != a.Prefix:
		return fmt.Errorf("prefix is %d in the rule but %d in the file's description; correct the rule", a.Prefix, stored)
	case stored == 0 || d.sameBlocks(a):
		return nil
	case !portable:
		return fmt.Errorf("the prefixes were written for other blocks (grid %v, rank_order %s) and may hold local sizes; restart on those, or set prefix_portable = true",
			d.Grid, d.RankOrder)
	case !allEqual(d.Prefixes):
		return fmt.Errorf("the ranks' prefixes differ, so despite prefix_portable they fit only the blocks that wrote them (grid %v, rank_order %s); restart on those",
			d.Grid, d.RankOrder)
	}
	return nil
}

// sameBlocks reports whether each rank of a holds the sites that it held when the file was written.
func (d *Description) sameBlocks(a *geometry.Array) bool {
	unsplitButOne := slices.Max(a.Grid) == a.Ranks()
	return slices.Equal(d.Grid, a.Grid) && (d.RankOrder == string(a.RankOrder) || unsplitButOne) &&
		slices.EqualFunc(d.Cuts, explicitCuts(a), slices.Equal)
}

// explicitCuts leaves out the cuts that only spell out the usual split, so that equal blocks compare equal.
func explicitCuts(a *geometry.Array) (cuts [][]int64) {
	for d, lengths := range a.Cuts {
		for c, length := range lengths {
			if _, usual := layout.Split(a.Global[d], a.Grid[d], int64(c)); length != usual {
				if cuts == nil {
					cuts = slices.Repeat([][]int64{{}}, len(a.Cuts))
				}
				cuts[d] = lengths
			}
		}
	}
	return cuts
}

func allEqual(prefixes [][]byte) bool {
	return !slices.ContainsFunc(prefixes, func(p []byte) bool { return !bytes.Equal(p, prefixes[0]) })
}
