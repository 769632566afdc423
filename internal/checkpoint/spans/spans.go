// Package spans keeps sets of numbers that come in long stretches, such as the bytes written to a block.
package spans

import (
	"cmp"
	"fmt"
	"slices"
	"sort"
	"strings"
)

// A Span is the numbers from its first element up to, but without, its second.
type Span [2]int64

// A Set holds offsets or ranks. Its spans ascend and never touch.
type Set []Span

// overlapping returns the indexes of the spans that share a number with lo to hi.
func (s Set) overlapping(lo, hi int64) (i, j int) {
	i = sort.Search(len(s), func(k int) bool { return s[k][1] > lo })
	return i, i + sort.Search(len(s)-i, func(k int) bool { return s[i+k][0] >= hi })
}

// Add adds the numbers from lo to hi.
func (s *Set) Add(lo, hi int64) {
	i, j := s.overlapping(lo-1, hi+1)
	if i < j {
		lo, hi = min(lo, (*s)[i][0]), max(hi, (*s)[j-1][1])
	}
	*s = slices.Replace(*s, i, j, Span{lo, hi})
}

// Remove removes the numbers from lo to hi.
func (s *Set) Remove(lo, hi int64) {
	i, j := s.overlapping(lo, hi)
	if i == j {
		return
	}
	left := make([]Span, 0, 2)
	if first := (*s)[i][0]; first < lo {
		left = append(left, Span{first, lo})
	}
	if last := (*s)[j-1][1]; last > hi {
		left = append(left, Span{hi, last})
	}
	*s = slices.Replace(*s, i, j, left...)
}

// Merge adds many spans at once, in any order.
func (s *Set) Merge(more []Span) {
	all := append(*s, more...)
	slices.SortFunc(all, func(a, b Span) int { return cmp.Compare(a[0], b[0]) })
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

// Meets reports whether s has any number from lo to hi.
func (s Set) Meets(lo, hi int64) bool {
	i, j := s.overlapping(lo, hi)
	return i < j
}

// Within returns a copy of the part of s from lo to hi.
func (s Set) Within(lo, hi int64) Set {
	i, j := s.overlapping(lo, hi)
	if i == j || lo >= hi {
		return nil
	}
	part := slices.Clone(s[i:j])
	part[0][0], part[j-i-1][1] = max(part[0][0], lo), min(part[j-i-1][1], hi)
	return part
}

// Gaps returns what s lacks from lo to hi.
func (s Set) Gaps(lo, hi int64) Set {
	var gaps Set
	for _, next := range append(s.Within(lo, hi), Span{hi, hi}) {
		if lo < next[0] {
			gaps = append(gaps, Span{lo, next[0]})
		}
		lo = next[1]
	}
	return gaps
}

// Count returns how many numbers s has.
func (s Set) Count() (n int64) {
	for _, each := range s {
		n += each[1] - each[0]
	}
	return n
}

// End is one past the highest number, or 0.
func (s Set) End() int64 {
	if len(s) == 0 {
		return 0
	}
	return s[len(s)-1][1]
}

// Ranks words a set of ranks for a message, numbered from first.
func (s Set) Ranks(first int64) string {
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
		text += fmt.Sprintf(" and %d more", s[most:].Count())
	}
	if s.Count() == 1 {
		return "rank " + text
	}
	return "ranks " + text
}

// Whole reports whether s is exactly the numbers below n.
func (s Set) Whole(n int64) bool { return len(s) == 1 && s[0] == Span{0, n} }

// Valid reports whether s, which came from another node, is in order and has only numbers below n.
func (s Set) Valid(n int64) bool {
	var end int64
	for _, each := range s {
		if each[0] < end || each[1] <= each[0] || each[1] > n {
			return false
		}
		end = each[1]
	}
	return true
}
