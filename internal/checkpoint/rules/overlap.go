package rules

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
)

// This file refuses the rules, and failing that the names, by which two checkpoints could be confused.

// maxComparisons bounds the pairs of bytes that telling a file's patterns apart may have to look at.
const maxComparisons = 1 << 25

// checkOverlaps refuses rules under which an ordinary name could mean two things.
func (r *Rules) checkOverlaps(globCost int) error {
	var patterns []Pattern
	work := 0
	for _, a := range r.Arrays {
		for _, p := range []Pattern{a.Blocks, a.File} {
			for _, q := range patterns {
				if mayOverlap(p, q) {
					work += p.length() * q.length()
				}
			}
			patterns, work = append(patterns, p), work+p.length()*globCost
		}
		if work > maxComparisons {
			return errors.New("the patterns and globs are too long and too much alike: telling them apart passes the limit of 2^25 comparisons")
		}
	}
	for i, a := range r.Arrays {
		if err := r.checkOverlap(a, r.Arrays[:i]); err != nil {
			return fmt.Errorf("array %d: %w", i+1, err)
		}
	}
	return nil
}

func (r *Rules) checkOverlap(a *Array, earlier []*Array) error {
	for i, other := range earlier {
		if name, ok := overlap(a.Blocks, other.Blocks, anyText); ok {
			return fmt.Errorf("blocks: %q overlaps %q of array %d: both match %q", a.Blocks, other.Blocks, i+1, name)
		}
		// Files such as u.{step}.lat and u.{step}.rng.lat meet only if a step has punctuation in it. They are
		// allowed, and such a step is refused when it comes.
		if name, ok := overlap(a.File, other.File, wordText); ok {
			return fmt.Errorf("file: %q overlaps %q of array %d: both match %q, and one array would replace the other; rename one, or limit a placeholder to digits, as in {step:d}",
				a.File, other.File, i+1, name)
		}
	}
	name := a.Blocks.sample()
	if final, ok := r.MatchFile(name); ok {
		return fmt.Errorf("blocks: %q overlaps file %q: both match %q, and a name that matches file is never a block; give file an ending of its own, such as .lat, or limit a placeholder to digits, as in {step:d}",
			a.Blocks, final.Array.File, name)
	}
	if _, ok := r.Match(name); !ok {
		return fmt.Errorf("blocks: %q overlaps the name of a description, which is file with .json added", a.Blocks)
	}
	if globbed(r.passthrough, name) {
		return fmt.Errorf("blocks: %q overlaps passthrough: both match %q", a.Blocks, name)
	}
	if name := a.File.sample(); globbed(r.passthrough, name) {
		return fmt.Errorf("file: %q overlaps passthrough: both match %q", a.File, name)
	}
	return nil
}

// checkName refuses a block name that can be read in two ways, or whose file other blocks could lead to.
func (r *Rules) checkName(path string, n Name) error {
	const cure = "separate the placeholders, give a width as in {rank:04}, or limit one to digits as in {step:d}"
	a := n.Array
	groups := a.Blocks.last.FindStringSubmatch(path)
	if groups == nil {
		return fmt.Errorf("the name is ambiguous: %q does not say which placeholder each digit belongs to; %s", a.Blocks, cure)
	}
	if values, ok := a.Blocks.values(groups); ok && !maps.Equal(values, n.values) {
		other := Name{Array: a, File: a.File.with(values), values: values}
		if other.findRank() == nil && (other.File != n.File || other.Rank != n.Rank) {
			return fmt.Errorf("the name is ambiguous: by %q it is rank %d of %q, or rank %d of %q; %s",
				a.Blocks, n.Rank+a.FirstRank, n.File, other.Rank+a.FirstRank, other.File, cure)
		}
	}
	final, ok := r.MatchFile(n.File)
	if !ok {
		return fmt.Errorf("its file would be %q, which does not match %q; %s", n.File, a.File, cure)
	}
	if theirs := final.Block(0, 0); final.Array != a || theirs != n.Block(0, 0) {
		return fmt.Errorf("its file %q is also that of other blocks, such as %q, and one checkpoint would replace the other; %s", n.File, theirs, cure)
	}
	if described, ok := strings.CutSuffix(n.File, description.Suffix); ok {
		if _, ok := r.MatchFile(described); ok {
			return fmt.Errorf("its file %q is also the description of %q", n.File, described)
		}
	}
	return nil
}

// A step matches one byte of a name: a given one, or any of a class.
type step struct {
	example byte
	class   func(byte) bool // nil for a literal
	repeats bool
}

func isDigit(c byte) bool  { return '0' <= c && c <= '9' }
func wordText(c byte) bool { return isDigit(c) || 'a' <= c|0x20 && c|0x20 <= 'z' || c >= 0x80 }
func anyText(c byte) bool  { return c != '/' }

func (s step) takes(c byte) bool { return c == s.example || s.class != nil && s.class(c) }

// length bounds the steps of a pattern.
func (p Pattern) length() (n int) {
	for _, t := range p.tokens {
		n += max(len(t.literal), t.width, 1)
	}
	return n
}

func (p Pattern) steps(text func(byte) bool) []step {
	var steps []step
	for _, t := range p.tokens {
		s := step{example: '1', class: text, repeats: !t.exact}
		if t.digits {
			s.class = isDigit
		}
		if t.exact {
			steps = append(steps, slices.Repeat([]step{s}, t.width)...)
		} else if t.name != "" {
			steps = append(steps, s)
		}
		for i := range len(t.literal) {
			steps = append(steps, step{example: t.literal[i]})
		}
	}
	return steps
}

func mayOverlap(p, q Pattern) bool {
	h, t := p.ends()
	i, u := q.ends()
	return (strings.HasPrefix(h, i) || strings.HasPrefix(i, h)) && (strings.HasSuffix(t, u) || strings.HasSuffix(u, t))
}

// overlap returns a name that both patterns match, with placeholders made of the given text. It works out
// which pairs of places in the two patterns one name can reach, and then traces a way back from their ends.
func overlap(p, q Pattern, text func(byte) bool) (string, bool) {
	if !mayOverlap(p, q) {
		return "", false
	}
	a, b := p.steps(text), q.steps(text)
	common := func(i, j int) (byte, bool) {
		if b[j].takes(a[i].example) {
			return a[i].example, true
		}
		return b[j].example, a[i].takes(b[j].example)
	}
	// A name reaches (i, j) if its last byte was taken by steps i of a and j of b.
	reached := make([]bool, len(a)*len(b))
	before := func(i, j int) (int, int, bool) {
		switch {
		case i > 0 && j > 0 && reached[(i-1)*len(b)+j-1]:
			return i - 1, j - 1, true
		case i > 0 && b[j].repeats && reached[(i-1)*len(b)+j]:
			return i - 1, j, true
		case j > 0 && a[i].repeats && reached[i*len(b)+j-1]:
			return i, j - 1, true
		}
		return -1, -1, i == 0 && j == 0
	}
	for i := range a {
		for j := range b {
			if _, _, ok := before(i, j); ok {
				_, reached[i*len(b)+j] = common(i, j)
			}
		}
	}
	if !reached[len(reached)-1] {
		return "", false
	}
	var name []byte
	for i, j := len(a)-1, len(b)-1; i >= 0; i, j, _ = before(i, j) {
		c, _ := common(i, j)
		name = append(name, c)
	}
	slices.Reverse(name)
	return string(name), true
}
