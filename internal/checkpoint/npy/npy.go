// Package npy is numpy's names for types, and the header of its .npy files.
package npy

import (
	"encoding/binary"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// A Type is a numpy type. The zero value stands for none.
type Type struct {
	Kind byte // f, c, i, u or b for numbers, S for text, and V for bytes of no known type
	Size int64
	Big  bool // big-endian
}

var (
	code = regexp.MustCompile(`^([<>=|]?)([fciubSV])(\d{1,18})$`)
	word = regexp.MustCompile(`^(?:np\.|numpy\.)?(float|complex|int|uint)(8|16|32|64|128)$`)

	sizes = map[byte][]int64{'f': {2, 4, 8, 16}, 'c': {8, 16, 32}, 'i': {1, 2, 4, 8}, 'u': {1, 2, 4, 8}, 'b': {1}}
)

// ParseType reads a type such as "f8", ">c16" or "float32". One that gives no byte order has this machine's.
func ParseType(text string) (Type, error) {
	short := text
	if m := word.FindStringSubmatch(strings.ToLower(text)); m != nil {
		bits, _ := strconv.Atoi(m[2]) // the pattern lists them
		short = fmt.Sprint(m[1][:1], bits/8)
	}
	if m := code.FindStringSubmatch(short); m != nil {
		t := Type{Kind: m[2][0]}
		t.Size, _ = strconv.ParseInt(m[3], 10, 64) // 18 digits fit
		if allowed, number := sizes[t.Kind]; slices.Contains(allowed, t.Size) || !number && t.Size > 0 {
			t.Big = t.Word() > 1 && (m[1] == ">" || m[1] != "<" && binary.NativeEndian.Uint16([]byte{0, 1}) == 1)
			return t, nil
		}
	}
	return Type{}, fmt.Errorf(`%.40q is not a numpy type such as "f8", ">c16", "i4" or "S16"`, text)
}

// Word is the number of bytes that a change of byte order reverses.
func (t Type) Word() int64 {
	switch t.Kind {
	case 'c':
		return t.Size / 2
	case 'S', 'V':
		return 1
	}
	return t.Size
}

// String gives the type as numpy does, with its byte order.
func (t Type) String() string {
	order := '<'
	if t.Word() == 1 {
		order = '|'
	} else if t.Big {
		order = '>'
	}
	return fmt.Sprintf("%c%c%d", order, t.Kind, t.Size)
}

// Header returns what numpy.save writes before an array whose sites have element bytes. A site of
// several numbers adds a fastest dimension.
func Header(t Type, element int64, shape []int64, fortran bool) []byte {
	const (
		magic  = "\x93NUMPY\x01\x00"
		align  = 64
		growth = 21 // digits that numpy leaves room for in the slowest dimension
	)
	if words := []int64{element / t.Size}; words[0] > 1 && fortran {
		shape = slices.Concat(words, shape)
	} else if words[0] > 1 {
		shape = slices.Concat(shape, words)
	}
	var lengths []string
	long := 0
	for _, n := range shape {
		if lengths = append(lengths, fmt.Sprint(n)); n > 1 {
			long++
		}
	}
	// An array that is in both orders at once is saved as C's.
	order, slowest, tuple := "False", lengths[0], strings.Join(lengths, ", ")
	if fortran && long > 1 {
		order, slowest = "True", lengths[len(lengths)-1]
	}
	if len(shape) == 1 {
		tuple += ","
	}
	text := fmt.Sprintf("{'descr': '%s', 'fortran_order': %s, 'shape': (%s), }%*s", t, order, tuple, growth-len(slowest), "")
	text += strings.Repeat(" ", align-(len(magic)+2+len(text)+1)%align) + "\n"
	return append(binary.LittleEndian.AppendUint16([]byte(magic), uint16(len(text))), text...)
}
