package infer

import (
	"cmp"
	"fmt"
	"io/fs"
	"maps"
	"math/bits"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

var digits = regexp.MustCompile(`\d+`)

// A family is the files whose names differ only in their numbers.
type family struct {
	literals []string   // the text before each number, and after the last
	numbers  [][]string // for each file
	files    []*file
}

// list finds the regular files under dir, by their relative names. It leaves out what is hidden.
func list(r *reader, dir string) (map[string]*file, error) {
	files := map[string]*file{}
	root, err := filepath.EvalSymlinks(dir)
	if err != nil {
		return nil, err
	}
	return files, filepath.WalkDir(root, func(at string, entry fs.DirEntry, err error) error {
		switch hidden := err == nil && at != root && entry.Name()[0] == '.'; {
		case err != nil:
			return err
		case hidden && entry.IsDir():
			return fs.SkipDir
		case hidden || !entry.Type().IsRegular():
			return nil
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		name, err := filepath.Rel(root, at)
		files[name] = &file{reader: r, path: at, size: info.Size()}
		return err
	})
}

func families(files map[string]*file) (all []*family) {
	byText := map[string]*family{}
	for _, name := range slices.Sorted(maps.Keys(files)) {
		key := digits.ReplaceAllString(name, "\x00")
		if byText[key] == nil {
			byText[key] = &family{literals: strings.Split(key, "\x00")}
			all = append(all, byText[key])
		}
		f := byText[key]
		f.numbers, f.files = append(f.numbers, digits.FindAllString(name, -1)), append(f.files, files[name])
	}
	return slices.DeleteFunc(all, func(f *family) bool { return len(f.files) < 2 })
}

func (f *family) String() string { return strings.Join(f.literals, "*") }

func numeric(text string) int {
	n, _ := strconv.Atoi(text) // the greatest int, if it overflows
	return n
}

// values are the distinct numbers in one place of the names, in order.
func (f *family) values(column int) (all []int) {
	for _, numbers := range f.numbers {
		all = append(all, numeric(numbers[column]))
	}
	slices.Sort(all)
	return slices.Compact(all)
}

// original is the first place that always holds the same number as this one, as in proc3/var.3.
func (f *family) original(column int) int {
	for c := range column {
		if len(f.values(c)) > 1 && !slices.ContainsFunc(f.numbers, func(n []string) bool { return numeric(n[c]) != numeric(n[column]) }) {
			return c
		}
	}
	return column
}

// A naming is one way to read a family's names, and the files of one checkpoint under it.
type naming struct {
	*family
	columns []int   // the places that give the rank, or its coordinates
	first   int     // what they count from
	axes    []axis  // one for each, if they are coordinates
	blocks  []*file // by rank
	ignored bool    // another place counts in the same way, and is taken for a step
}

// namings lists the readings, those with the most coordinates first. Ranks count from 0 or 1 without a gap.
func (f *family) namings() (all []naming) {
	var counting []int
	for c := range len(f.literals) - 1 {
		if v := f.values(c); len(v) > 1 && v[0] <= 1 && v[len(v)-1]-v[0] == len(v)-1 && f.original(c) == c {
			counting = append(counting, c)
		}
	}
	counting = counting[max(len(counting)-5, 0):]
	for subset := uint(1)<<len(counting) - 1; subset > 0; subset-- {
		n := naming{family: f, first: f.values(counting[bits.TrailingZeros(subset)])[0]}
		alike := true
		for i, c := range counting {
			if same := f.values(c)[0] == n.first; subset>>i&1 == 1 {
				n.columns, alike = append(n.columns, c), alike && same
			} else {
				n.ignored = n.ignored || same && !stepWord.MatchString(f.literals[c])
			}
		}
		if alike && len(n.columns) <= len(letters) && n.choose() {
			all = append(all, n)
		}
	}
	slices.SortStableFunc(all, func(a, b naming) int { return cmp.Compare(len(b.columns), len(a.columns)) })
	return all
}

const letters = "ijkl"

var (
	stepWord       = regexp.MustCompile(`(?i)(step|iter|time|cycle|(^|[^a-z])(t|it))[._=-]?$`)
	coordinateWord = regexp.MustCompile(`(?i)[xyzijk]$`)
)

// choose takes the last checkpoint that has a file for every rank: by then its fields have structure.
func (n *naming) choose() bool {
	ranks := 1
	for _, c := range n.columns {
		count := len(n.values(c))
		if n.axes, ranks = append(n.axes, axis{ranks, count}), ranks*count; ranks > len(n.files) {
			return false
		}
	}
	var others []int
	for c := range len(n.literals) - 1 {
		if !slices.Contains(n.columns, n.original(c)) {
			others = append(others, c)
		}
	}
	checkpoints := map[string]map[int]*file{}
	for i, numbers := range n.numbers {
		key, rank := "", 0
		for _, c := range others {
			key += fmt.Sprintf("%30s", numbers[c])
		}
		for j, c := range n.columns {
			rank += (numeric(numbers[c]) - n.first) * n.axes[j].step
		}
		if checkpoints[key] == nil {
			checkpoints[key] = map[int]*file{}
		}
		checkpoints[key][rank] = n.files[i]
	}
	if len(n.columns) == 1 && len(n.siblings()) == 0 {
		n.axes = nil
	}
	for _, key := range slices.Backward(slices.Sorted(maps.Keys(checkpoints))) {
		if files := checkpoints[key]; len(files) == ranks {
			for rank := range ranks {
				n.blocks = append(n.blocks, files[rank])
			}
			return true
		}
	}
	return false
}

// siblings are the places beside the coordinates that look like them but never change, as in
// x000y003: the coordinates of dimensions that are not split.
func (n *naming) siblings() (found []int) {
	for _, c := range []int{n.columns[0] - 1, n.columns[len(n.columns)-1] + 1} {
		if c < 0 || c >= len(n.literals)-1 || !slices.Equal(n.values(c), []int{n.first}) {
			continue
		}
		width := len(n.numbers[0][c])
		lettered := coordinateWord.MatchString(n.literals[c]) && coordinateWord.MatchString(n.literals[n.columns[0]])
		if width == len(n.numbers[0][n.columns[0]]) && (lettered || n.first == 1 && width >= 3) {
			found = append(found, c)
		}
	}
	return found
}

var (
	endsInLetter = regexp.MustCompile(`\pL$`)
	rankWord     = regexp.MustCompile(`(?i)([._-]*(rank|proc|pe|cpu|task)[._-]?|[._-]+[pr]?|[xyz])?\x00`)
	onlyRanks    = regexp.MustCompile(`[^/{\x00]*(\x00[^/{\x00]*)+/`)
)

// patterns returns the names of the blocks and of their file. coordinate gives the letter for a place
// in the names, or "" for none.
func (n *naming) patterns(coordinate func(column int) string, ending string) (blocks, final string) {
	others := 0
	for c, literal := range n.literals[:len(n.literals)-1] {
		text, name := n.numbers[0][c], coordinate(n.original(c))
		blocks, final = blocks+literal, final+literal
		if name != "" {
			if len(text) > 1 && text[0] == '0' {
				name += fmt.Sprintf(":%02d", len(text))
			}
			blocks, final = blocks+"{"+name+"}", final+"\x00"
			continue
		}
		// The digits of h5, f64 and 3d are part of a word.
		inWord := endsInLetter.MatchString(literal) && (len(text) == 1 || text == "32" || text == "64") ||
			len(text) == 1 && strings.HasPrefix(strings.ToLower(n.literals[c+1]), "d")
		if !inWord || slices.ContainsFunc(n.numbers, func(numbers []string) bool { return numbers[c] != text }) {
			if text, others = "{step:d}", others+1; others > 1 {
				text = fmt.Sprintf("{step%d:d}", others)
			}
		}
		blocks, final = blocks+text, final+text
	}
	last := n.literals[len(n.literals)-1]
	if ext := path.Ext(last); len(ext) < len(last) || !strings.HasSuffix(last, "/"+ext) {
		blocks, final = blocks+last, final+strings.TrimSuffix(last, ext)
	} else {
		blocks, final = blocks+last, final+last
	}
	final = strings.TrimRight(rankWord.ReplaceAllString(onlyRanks.ReplaceAllString(final, ""), ""), "._-")
	dir, base := path.Split(final)
	return blocks, dir + cmp.Or(strings.TrimLeft(base, "._-"), "array") + ending
}
