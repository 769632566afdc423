package geometry

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/lexfs/lexfs/internal/checkpoint/npy"
)

// A Value is integers in a block that follow from the grid. They are checked on a write and made on a read.
type Value string

// The values.
const (
	Local  Value = "local"  // the block's lengths in another part, without halo
	Start  Value = "start"  // where the block begins in another part
	Coords Value = "coords" // the rank's place in the grid
	Grid   Value = "grid"
	Rank   Value = "rank"
	Ranks  Value = "ranks"

	npyHeader Value = "npy"
)

func (p *Part) integers(coords []int64) []int64 {
	var all []int64
	switch p.Value {
	case Local, Start:
		for d := range p.of.Global {
			n, count := p.of.cut(d, p.of.place(d, coords))
			if p.Value == Local {
				n = count
			}
			all = append(all, n)
		}
	case Coords:
		all = slices.Clone(coords)
	case Grid:
		all = slices.Clone(p.array.Grid)
	case Rank:
		all = []int64{p.array.Rank(coords)}
	case Ranks:
		all = []int64{p.array.ranks}
	}
	for i := range all {
		all[i] += p.First
	}
	if p.Axes == nil {
		return all
	}
	var chosen []int64
	for _, axis := range p.Axes {
		chosen = append(chosen, all[axis])
	}
	return chosen
}

func (p *Part) valueBytes(coords []int64) (all []byte) {
	if p.Value == npyHeader {
		var shape []int64
		for d := range p.of.Global {
			shape = append(shape, p.of.local(d, coords))
		}
		return npy.Header(p.of.Type, p.of.Element, shape, p.array.Order == Fortran)
	}
	for _, n := range p.integers(coords) {
		word := binary.LittleEndian.AppendUint64(nil, uint64(n))[:p.Type.Size]
		if p.Type.Big {
			slices.Reverse(word)
		}
		all = append(all, word...)
	}
	return all
}

func (p *Part) badValue(coords []int64) error {
	if p.Value == npyHeader {
		header := p.valueBytes(coords)
		return fmt.Errorf("its .npy header is not %s as numpy.save writes it: check dtype, order, global, grid and halo",
			bytes.TrimSpace(header[bytes.IndexByte(header[10:], '{')+10:]))
	}
	return fmt.Errorf("part %q contradicts the rule, by which its value %q is %v here: check grid, rank_order, global and cuts, and the part's dtype and first",
		p.Name, p.Value, p.integers(coords))
}

func (p *Part) checkValue() error {
	a := p.array
	if p.Type.Kind != 'i' && p.Type.Kind != 'u' {
		return keyError("dtype", `a value needs a type of integer, such as "i4"`)
	}
	if p.First != 0 && p.First != 1 {
		return keyError("first", "is %d; it must be 0 or 1", p.First)
	}
	count, largest := 1, a.ranks
	switch p.Value {
	case Local, Start:
		arrays := slices.DeleteFunc(slices.Clone(a.Stored), func(q *Part) bool { return len(q.Global) == 0 || p.Of != "" && q.Name != p.Of })
		if len(arrays) != 1 {
			return keyError("of", "must name the part, one with a global, whose block the value %q is about", p.Value)
		}
		p.of = arrays[0]
		count, largest = len(p.of.Global), 0
		for d := range p.of.Global {
			start, _ := p.of.cut(d, p.of.blocks(d)-1)
			if _, longest := p.of.cut(d, 0); p.Value == Start {
				largest = max(largest, start)
			} else if largest = max(largest, longest); p.of.cutStarts[d] != nil {
				largest = max(largest, slices.Max(p.of.Cuts[d]))
			}
		}
	case Coords, Grid:
		count, largest = len(a.Grid), slices.Max(a.Grid)
	}
	if len(p.Axes) > maxDimensions || slices.ContainsFunc(p.Axes, func(axis int64) bool { return axis < 0 || axis >= int64(count) }) || p.Axes != nil && len(p.Axes) == 0 {
		return keyError("axes", "must choose among the value's %d integers, from 0", count)
	}
	bits := 8 * p.Type.Size
	if p.Type.Kind == 'i' {
		bits--
	}
	if (largest+p.First)>>bits != 0 {
		return keyError("dtype", "%s cannot hold %d", p.Type, largest+p.First)
	}
	return nil
}
