package rules

import (
	"bytes"
	"errors"
	"fmt"
	"slices"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/geometry"
	"github.com/lexfs/lexfs/layout"
)

// Describe returns the description of a file written through the rule. Prefixes are by rank, and digits
// is as in Name.
func (a *Array) Describe(sum description.Checksum, prefixes [][]byte, digits int) *description.Description {
	return &description.Description{
		Global: a.Shape(), Order: string(a.Order), Element: a.Element, Offset: a.Offset, Checksum: sum,
		Grid: a.Grid, RankOrder: string(a.RankOrder), Cuts: a.Cuts, RankDigits: digits, Prefixes: prefixes,
	}
}

// Agree reports why blocks cannot be read through the rule from a file of this size and description,
// which may be nil. Otherwise it returns each rank's prefix.
func (a *Array) Agree(d *description.Description, size int64) (prefix func(rank int64) []byte, err error) {
	differs := func(key string, rule, file any) error {
		return fmt.Errorf("the rule's %s is %v but the file's description has %v", key, rule, file)
	}
	switch {
	case d == nil:
	case !slices.Equal(d.Global, a.Shape()):
		return nil, differs("global, with any halo kept at the edges,", dotted(a.Shape()), dotted(d.Global))
	case d.Order != string(a.Order) && len(a.Global) > 1:
		return nil, differs("order", a.Order, d.Order)
	case d.Element != a.Element:
		return nil, differs("element", a.Element, d.Element)
	case d.Offset != a.Offset:
		return nil, differs("offset", a.Offset, d.Offset)
	}
	if size != a.FileSize() {
		return nil, fmt.Errorf("the file has %d bytes but the rule's global, element and offset give %d", size, a.FileSize())
	}
	switch {
	case a.Prefix == 0:
		return func(int64) []byte { return nil }, nil
	case d == nil || len(d.Prefixes) == 0:
		return nil, errors.New("the rule has a prefix, but the file has no description that holds the ranks' prefixes")
	case int64(len(d.Prefixes[0])) != a.Prefix:
		return nil, differs("prefix", a.Prefix, len(d.Prefixes[0]))
	case a.sameBlocks(d):
		return func(rank int64) []byte { return d.Prefixes[rank] }, nil
	case !a.PrefixPortable:
		return nil, fmt.Errorf("the prefixes were written for other blocks (grid %s, rank_order %s) than the rule's (grid %s, rank_order %s, and its cuts); "+
			"if they hold no local sizes, set prefix_portable = true", dotted(d.Grid), d.RankOrder, dotted(a.Grid), a.RankOrder)
	}
	first := d.Prefixes[0]
	if rank := slices.IndexFunc(d.Prefixes, func(p []byte) bool { return !bytes.Equal(p, first) }); rank >= 0 {
		return nil, fmt.Errorf("prefix_portable needs equal prefixes, but those of ranks %d and %d differ; read on the grid that wrote the file, %s",
			a.FirstRank, int64(rank)+a.FirstRank, dotted(d.Grid))
	}
	return func(int64) []byte { return first }, nil
}

// sameBlocks reports whether every rank has the box that it had when the file was written.
func (a *Array) sameBlocks(d *description.Description) bool {
	if !slices.Equal(d.Grid, a.Grid) {
		return false
	}
	split := 0
	for dim, blocks := range a.Grid {
		if blocks > 1 {
			split++
		}
		if !slices.Equal(a.lengths(a.Cuts, dim), a.lengths(d.Cuts, dim)) {
			return false
		}
	}
	return split < 2 || d.RankOrder == string(a.RankOrder)
}

// lengths returns the sites of each block in one dimension, under some cuts.
func (a *Array) lengths(cuts [][]int64, dim int) []int64 {
	if dim < len(cuts) && len(cuts[dim]) > 0 {
		return slices.Clone(cuts[dim])
	}
	lengths := make([]int64, a.Grid[dim])
	for c := range lengths {
		_, lengths[c] = layout.Split(a.Global[dim], a.Grid[dim], int64(c))
	}
	return lengths
}

// Rows says who writes what of the file, for the rows placement.
func (a *Array) Rows() *layout.Rows {
	r := &layout.Rows{Global: a.Shape(), Grid: slices.Clone(a.Grid), Element: a.Element, Offset: a.Offset}
	for dim := range a.Grid {
		unit := make([]int64, len(a.Grid))
		unit[dim] = 1
		r.RankStep = append(r.RankStep, a.Rank(unit))
		var lengths []int64
		if kept := (r.Global[dim] - a.Global[dim]) / 2; kept > 0 || a.Cuts != nil && len(a.Cuts[dim]) > 0 {
			lengths = a.lengths(a.Cuts, dim)
			lengths[0] += kept
			lengths[len(lengths)-1] += kept
		}
		r.Cuts = append(r.Cuts, lengths)
	}
	if a.Order == geometry.C {
		slices.Reverse(r.Global)
		slices.Reverse(r.Grid)
		slices.Reverse(r.RankStep)
		slices.Reverse(r.Cuts)
	}
	return r
}
