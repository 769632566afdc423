// Package rules reads the rules file and says what a name in the mount stands for.
package rules

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/bmatcuk/doublestar/v4"

	"github.com/lexfs/lexfs/internal/checkpoint/geometry"
	"github.com/lexfs/lexfs/internal/printable"
)

const hiddenPrefix = ".lexfs-"

// Rules is a checked rules file. A nil *Rules has no rules. Paths are relative to the mount.
type Rules struct {
	Arrays       []*Array
	byFile       []*Array // the more literal text a file pattern has, the better its claim to a name
	passthrough  []string
	keepPrevious []string
}

// Array is one [[array]] rule.
type Array struct {
	*geometry.Array
	Blocks, File   Pattern
	PrefixPortable bool
}

// Shared reports whether Blocks names one file that holds all blocks end to end.
func (a *Array) Shared() bool {
	return !slices.ContainsFunc(a.Blocks.tokens, func(p token) bool { return isNumber(p.name) })
}

func (a *Array) String() string {
	what := "global " + dotted(a.Stored[0].Global)
	if a.Listed {
		what = fmt.Sprint(len(a.Parts), " parts")
	}
	return fmt.Sprintf("%s -> %s: %s, grid %s (%d ranks)", printable.Name(a.Blocks.text), printable.Name(a.File.text), what, dotted(a.Grid), a.Ranks())
}

func dotted(dimensions []int64) string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(dimensions), "[]"), " ", ".")
}

// Passthrough reports whether a file goes straight to the backing. A glob without a slash is matched
// against the last element of the path. Block names never pass through.
func (r *Rules) Passthrough(name string) bool {
	if !isLockProbe(name) && (r == nil || !globbed(r.passthrough, name)) {
		return false
	}
	_, block := r.Match(name)
	return !block
}

// isLockProbe recognises the empty file that each rank of Open MPI makes, locks and removes in every
// MPI_File_open. Giving it a record, and a synced entry in the journal, was half of the cost of that call.
func isLockProbe(name string) bool {
	stem := strings.TrimRight(name, "0123456789")
	return stem != name && strings.HasSuffix(stem, ".locktest.")
}

// PreviousSuffix ends the name of the copy that keep_previous keeps.
const PreviousSuffix = ".prev"

// KeepsPrevious reports whether keep_previous names a file. It never names a kept copy or a checkpoint,
// the description of either, a block or a passthrough file.
func (r *Rules) KeepsPrevious(name string) bool {
	if r == nil || !globbed(r.keepPrevious, name) || hidden(name) || globbed(r.passthrough, name) || isLockProbe(name) {
		return false
	}
	file := strings.TrimSuffix(name, ".json")
	_, final := r.MatchFile(file)
	_, block := r.Match(name)
	return !strings.HasSuffix(file, PreviousSuffix) && !final && !block
}

func globbed(globs []string, name string) bool {
	return slices.ContainsFunc(globs, func(glob string) bool {
		if strings.Contains(glob, "/") {
			return doublestar.MatchUnvalidated(strings.TrimPrefix(glob, "./"), name)
		}
		return doublestar.MatchUnvalidated(glob, path.Base(name))
	})
}

// Digest is equal for rules that mean the same, after ${VAR} has been filled in. It is empty for no rules.
func (r *Rules) Digest() string {
	if r == nil || len(r.Arrays)+len(r.passthrough)+len(r.keepPrevious) == 0 {
		return ""
	}
	h := sha256.New()
	fmt.Fprintf(h, "%q %q", r.passthrough, r.keepPrevious)
	for _, a := range r.Arrays {
		fmt.Fprintf(h, "%q %q %t %v", a.Blocks, a.File, a.PrefixPortable, a.Spec)
	}
	return fmt.Sprintf("%x", h.Sum(nil)[:12])
}

// A Name is a path as a rule understands it.
type Name struct {
	Array  *Array
	File   string // the checkpoint's final name
	Rank   int64  // from 0, whatever first_rank is; 0 for a shared file or a final name
	Digits int    // the width of the name's numbers if they have leading zeros, or 0
	Err    error  // why the name, though it matches, is no block: it is outside the grid, or ambiguous
	values map[string]string
}

// Values returns the placeholders of the checkpoint's file or block that a path ends with, or none. The path
// need not be relative to the mount.
func (r *Rules) Values(name string) map[string]string {
	if absolute, err := filepath.Abs(name); err == nil {
		name = absolute
	}
	for more := true; more; _, name, more = strings.Cut(name, "/") {
		n, ok := r.MatchFile(name)
		if !ok {
			n, ok = r.Match(name)
		}
		if ok {
			return n.values
		}
	}
	return map[string]string{}
}

// MatchFile reports whether a path is the final name of a checkpoint.
func (r *Rules) MatchFile(name string) (Name, bool) {
	if r == nil || hidden(name) {
		return Name{}, false
	}
	for _, a := range r.byFile {
		if values, ok := a.File.match(name); ok {
			return Name{Array: a, File: name, values: values}, true
		}
	}
	return Name{}, false
}

// Match reports whether a path is a block name. A final name or its description never is.
func (r *Rules) Match(name string) (Name, bool) {
	if r == nil || hidden(name) {
		return Name{}, false
	}
	for _, a := range r.Arrays {
		values, ok := a.Blocks.match(name)
		if !ok {
			continue
		}
		_, final := r.MatchFile(name)
		_, description := r.MatchFile(strings.TrimSuffix(name, ".json"))
		n := Name{Array: a, values: values, File: a.File.with(values)}
		// A placeholder's text, such as "..", must not lead the final name somewhere else.
		if final || description || !fs.ValidPath(strings.ToValidUTF8(n.File, "_")) || hidden(n.File) {
			return Name{}, false
		}
		if n.Err = n.findRank(); n.Err == nil {
			n.Err = r.checkName(name, n)
		}
		return n, true
	}
	return Name{}, false
}

func hidden(name string) bool { return strings.Contains("/"+name, "/"+hiddenPrefix) }

func (n *Name) findRank() error {
	a := n.Array
	number := func(name string, count int64) (int64, error) {
		text, ok := n.values[name]
		if !ok {
			return 0, nil
		}
		if len(text) > 1 && text[0] == '0' {
			n.Digits = len(text)
		}
		value, err := strconv.ParseInt(text, 10, 64)
		if err != nil || value < a.FirstRank || value-a.FirstRank >= count {
			return 0, fmt.Errorf("%s %s is outside the grid %s, where it runs from %d to %d: check grid and first_rank in the rules",
				name, text, dotted(a.Grid), a.FirstRank, a.FirstRank+count-1)
		}
		return value - a.FirstRank, nil
	}
	var err error
	if a.Blocks.has("rank") {
		n.Rank, err = number("rank", a.Ranks())
		return err
	}
	coords := make([]int64, len(a.Grid))
	for d := range min(len(coords), len(coordinates)) {
		if coords[d], err = number(coordinates[d], a.Grid[d]); err != nil {
			return err
		}
	}
	n.Rank = a.Rank(coords)
	return nil
}

// Block returns the name of a rank's block of the same checkpoint. Numbers are padded with zeros to
// the width that the pattern gives, or else to digits.
func (n Name) Block(rank int64, digits int) string {
	a := n.Array
	return a.Blocks.fill(func(p token) string {
		if !isNumber(p.name) {
			return n.values[p.name]
		}
		value, width := rank, digits
		if p.name != "rank" {
			value = a.Coords(rank)[slices.Index(coordinates, p.name)]
		}
		if p.width > 0 {
			width = p.width
		}
		return fmt.Sprintf("%0*d", width, value+a.FirstRank)
	})
}

// FileDirs returns the directories in which to look for the final names of the blocks in dir. It calls
// list for a directory's entries where dir does not decide the name.
func (r *Rules) FileDirs(dir string, list func(dir string) []string) []string {
	if r == nil {
		return nil
	}
	var all []string
	for _, a := range r.Arrays {
		values, ok := a.Blocks.matchDir(dir)
		if !ok {
			continue
		}
		places := []string{"."}
		for _, element := range a.File.dirs {
			var deeper []string
			for _, place := range places {
				for _, name := range element.expand(values, func() []string { return list(place) }) {
					deeper = append(deeper, path.Join(place, name))
				}
			}
			places = deeper
		}
		all = append(all, places...)
	}
	slices.Sort(all)
	return slices.Compact(all)
}

// RankOfDir returns the rank that a directory of blocks is named for, if it is named for one.
func (a *Array) RankOfDir(dir string) (int64, bool) {
	values, _ := a.Blocks.matchDir(dir)
	rank, err := strconv.ParseInt(values["rank"], 10, 64)
	return rank - a.FirstRank, err == nil
}

// NameSize is the size of the file that holds a rank's block: the block itself, or a shared file of all of them.
func (a *Array) NameSize(rank int64) int64 {
	if a.Shared() {
		return a.Start(a.Ranks())
	}
	return a.BlockSize(rank)
}
