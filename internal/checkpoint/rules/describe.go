package rules

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/geometry"
	"github.com/lexfs/lexfs/internal/checkpoint/npy"
)

// Description describes a file written through the rule. Prefixes are by rank, and digits is as in Name.
func (a *Array) Description(sums description.Sums, prefixes [][]byte, digits int) *description.Description {
	first := a.Stored[0]
	d := &description.Description{
		Order: string(a.Order), Offset: first.Offset,
		Grid: a.Grid, RankOrder: string(a.RankOrder), RankDigits: digits, Prefixes: prefixes,
	}
	if a.Npy {
		d.Header = description.Npy
	}
	// Whatever version 1 can describe stays readable by the programs that know no other.
	if !a.Listed && first.Type.Size == 0 && first.Name == soleName {
		d.Global, d.Element, d.Cuts = first.Shape(), first.Element, first.Cuts
	} else {
		for _, p := range a.Stored {
			d.Parts = append(d.Parts, description.Part{
				Name: p.Name, Type: p.StoredType().String(), Global: append([]int64{}, p.Shape()...), Element: p.Element, Offset: p.Offset, Cuts: p.Cuts,
			})
		}
	}
	d.SetSums(sums)
	return d
}

// Outline describes the rule's files, but for what differs from one to the next.
func (a *Array) Outline() *description.Description { return a.Description(nil, nil, 0) }

func differs(key string, rule, file any) error {
	return fmt.Errorf("the rule's %s is %v but the file's description has %v", key, rule, file)
}

// Agree reports why blocks cannot be read through the rule from a file of this size and description,
// which may be nil. Otherwise it returns each rank's prefix.
func (a *Array) Agree(d *description.Description, size int64) (prefix func(rank int64) []byte, err error) {
	if d != nil {
		if err := a.sameParts(d); err != nil {
			return nil, err
		}
	}
	if size != a.FileSize() {
		return nil, fmt.Errorf("the file has %d bytes but the rule's global, element and offset give %d", size, a.FileSize())
	}
	switch {
	case a.Prefix == 0:
		return func(int64) []byte { return nil }, nil
	case d == nil || len(d.Prefixes) == 0:
		return nil, errors.New("the rule has a prefix or private bytes, but the file has no description that holds the ranks' prefixes")
	case int64(len(d.Prefixes[0])) != a.Prefix:
		return nil, differs("prefix, or all of its private bytes,", a.Prefix, len(d.Prefixes[0]))
	case a.sameBlocks(d):
		return func(rank int64) []byte { return d.Prefixes[rank] }, nil
	case !a.PrefixPortable:
		return nil, fmt.Errorf("the prefixes or private bytes were written for other blocks (grid %s, rank_order %s) than the rule's (grid %s, rank_order %s, and its cuts); "+
			"if they hold no local sizes, set prefix_portable = true", dotted(d.Grid), d.RankOrder, dotted(a.Grid), a.RankOrder)
	}
	first := d.Prefixes[0]
	if rank := slices.IndexFunc(d.Prefixes, func(p []byte) bool { return !bytes.Equal(p, first) }); rank >= 0 {
		return nil, fmt.Errorf("prefix_portable needs equal prefixes or private bytes, but those of ranks %d and %d differ; read on the grid that wrote the file, %s",
			a.FirstRank, int64(rank)+a.FirstRank, dotted(d.Grid))
	}
	return func(int64) []byte { return first }, nil
}

func (a *Array) sameParts(d *description.Description) error {
	parts := d.Stored()
	if len(parts) != len(a.Stored) {
		return differs("number of stored parts", len(a.Stored), len(parts))
	}
	for i, p := range a.Stored {
		if err := a.samePart(p, parts[i], d); err != nil && a.Listed {
			return fmt.Errorf("part %q: %w", p.Name, err)
		} else if err != nil {
			return err
		}
	}
	return nil
}

func (a *Array) samePart(p *geometry.Part, stored description.Part, d *description.Description) error {
	t, theirs := p.StoredType(), npy.Type{Kind: 'V'}
	if stored.Type != "" {
		theirs, _ = npy.ParseType(stored.Type) // the description was checked
	}
	switch {
	case len(a.Stored) > 1 && stored.Name != p.Name:
		return differs("name", strconv.Quote(p.Name), strconv.Quote(stored.Name))
	case !slices.Equal(stored.Global, p.Shape()):
		return differs("global, with any halo kept at the edges,", dotted(p.Shape()), dotted(stored.Global))
	case d.Order != string(a.Order) && len(p.Global) > 1:
		return differs("order", a.Order, d.Order)
	case t.Kind != 'V' && theirs.Kind != 'V' && t != theirs:
		return differs("dtype, after any swap,", t, theirs)
	case stored.Element != p.Element:
		return differs("element", p.Element, stored.Element)
	case stored.Offset != p.Offset:
		return differs("offset", p.Offset, stored.Offset)
	}
	return nil
}

// sameBlocks reports whether every rank has the boxes that it had when the file was written.
func (a *Array) sameBlocks(d *description.Description) bool {
	if !slices.Equal(d.Grid, a.Grid) {
		return false
	}
	for i, stored := range d.Stored() {
		p := a.Stored[i]
		for dim := range p.Global {
			if !slices.Equal(p.Lengths(p.Cuts, dim), p.Lengths(stored.Cuts, dim)) {
				return false
			}
		}
	}
	split := slices.DeleteFunc(slices.Clone(a.Grid), func(blocks int64) bool { return blocks == 1 })
	return len(split) < 2 || d.RankOrder == string(a.RankOrder)
}
