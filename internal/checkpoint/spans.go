package checkpoint

import (
	"cmp"
	"fmt"
	"slices"
	"sort"
	"strings"
)

// A span is the numbers from its first element up to, but without, its second.
type span [2]int64

// spans is a set of offsets or ranks. Its spans ascend and never touch.
type spans []span

// overlapping returns the indexes of the spans that share a number with lo to hi.
func (s spans) overlapping(lo, hi int64) (i, j int) {
	i = sort.Search(len(s), func(k int) bool { return s[k][1] > lo })
	return i, i + sort.Search(len(s)-i, func(k int) bool { return s[i+k][0] >= hi })
}

func (s *spans) add(lo, hi int64) {
	i, j := s.overlapping(lo-1, hi+1)
	if i < j {
		lo, hi = min(lo, (*s)[i][0]), max(hi, (*s)[j-1][1])
	}
	*s = slices.Replace(*s, i, j, span{lo, hi})
}

func (s *spans) remove(lo, hi int64) {
	i, j := s.overlapping(lo, hi)
	if i == j {
		return
	}
	left := make([]span, 0, 2)
	if first := (*s)[i][0]; first < lo {
		left = append(left, span{first, lo})
	}
	if last := (*s)[j-1][1]; last > hi {
		left = append(left, span{hi, last})
	}
	*s = slices.Replace(*s, i, j, left...)
}

// merge adds many spans at once, in any order.
func (s *spans) merge(more []span) {
	all := append(*s, more...)
	slices.SortFunc(all, func(a, b span) int { return cmp.Compare(a[0], b[0]) })
	merged := all[:0]
	for _, next := range all {
		if last := len(merged) - 1; last >= 0 && next[0] <= merged[last][1] {
			merged[last][1] = max(merged[last][1], next[1])
		} else {
			merged = append(merged, next)
		}
	}
	*s = merged
}

func (s spans) meets(lo, hi int64) bool {
	i, j := s.overlapping(lo, hi)
	return i < j
}

// within returns a copy of the part of s from lo to hi.
func (s spans) within(lo, hi int64) spans {
	i, j := s.overlapping(lo, hi)
	if i == j || lo >= hi {
		return nil
	}
	part := slices.Clone(s[i:j])
	part[0][0], part[j-i-1][1] = max(part[0][0], lo), min(part[j-i-1][1], hi)
	return part
}

// gaps returns what s lacks from lo to hi.
func (s spans) gaps(lo, hi int64) spans {
	var gaps spans
	for _, next := range append(s.within(lo, hi), span{hi, hi}) {
		if lo < next[0] {
			gaps = append(gaps, span{lo, next[0]})
		}
		lo = next[1]
	}
	return gaps
}

func (s spans) count() (n int64) {
	for _, each := range s {
		n += each[1] - each[0]
	}
	return n
}

func (s spans) end() int64 {
	if len(s) == 0 {
		return 0
	}
	return s[len(s)-1][1]
}

// ranks words a set of ranks for a message, numbered from first.
func (s spans) ranks(first int64) string {
	const most = 32
	var words []string
	for _, each := range s[:min(len(s), most)] {
		lo, last := each[0]+first, each[1]-1+first
		if last-lo > 7 {
			words = append(words, fmt.Sprintf("%d-%d", lo, last))
			continue
		}
		for rank := lo; rank <= last; rank++ {
			words = append(words, fmt.Sprint(rank))
		}
	}
	text := strings.Join(words, ", ")
	if len(s) > most {
		text += fmt.Sprintf(" and %d more", s[most:].count())
	}
	if s.count() == 1 {
		return "rank " + text
	}
	return "ranks " + text
}
