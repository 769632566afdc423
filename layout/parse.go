package layout

import (
	"encoding/binary"
	"errors"
	"fmt"
)

// MaxEncodedView is the longest encoding that ParseView takes.
const MaxEncodedView = 16 << 20

// The nodes of an encoded view. All words are little-endian int64s, in prefix order.
const (
	tagRun    = 1 // offset, length
	tagRepeat = 2 // count, step, child
	tagConcat = 3 // n, then n children
	tagShift  = 4 // bytes, child
)

var errMalformed = errors.New("malformed view")

// ParseView decodes a view as the MPI-IO interposer sends it.
func ParseView(b []byte) (*View, error) {
	if len(b) > MaxEncodedView {
		return nil, fmt.Errorf("%w: over %d bytes", ErrTooLarge, MaxEncodedView)
	}
	p := viewParser{rest: b}
	v, err := p.node(0)
	if p.short || err == nil && len(p.rest) > 0 {
		return nil, errMalformed
	}
	return v, err
}

type viewParser struct {
	rest  []byte
	short bool
}

func (p *viewParser) word() int64 {
	if len(p.rest) < 8 {
		p.short = true
		return 0
	}
	w := binary.LittleEndian.Uint64(p.rest)
	p.rest = p.rest[8:]
	return int64(w)
}

func (p *viewParser) node(depth int) (*View, error) {
	if depth > 2*MaxDepth { // each level may come wrapped in a shift
		return nil, fmt.Errorf("%w: over %d levels", ErrTooLarge, MaxDepth)
	}
	switch tag, first := p.word(), p.word(); tag {
	case tagRun:
		return Run(first, p.word())
	case tagRepeat:
		step := p.word()
		child, err := p.node(depth + 1)
		if err != nil {
			return nil, err
		}
		return Repeat(child, first, step)
	case tagShift:
		child, err := p.node(depth + 1)
		if err != nil {
			return nil, err
		}
		return Shift(child, first)
	case tagConcat:
		if first < 0 {
			break
		}
		var parts []*View
		for range first {
			part, err := p.node(depth + 1)
			if err != nil {
				return nil, err
			}
			parts = append(parts, part)
		}
		return Concat(parts...)
	}
	return nil, errMalformed
}
