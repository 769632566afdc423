package compare

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/lexfs/lexfs/internal/checkpoint/rules"
)

type files map[string]string

func (f files) with(changes files) files {
	f = maps.Clone(f)
	maps.Copy(f, changes)
	return f
}

func (f files) tree(t *testing.T) Tree {
	t.Helper()
	dir := t.TempDir()
	for name, text := range f {
		path := filepath.Join(dir, name)
		err := os.MkdirAll(filepath.Dir(path), 0o755)
		if target, link := strings.CutPrefix(text, "-> "); link && err == nil {
			err = os.Symlink(target, path)
		} else if err == nil {
			err = os.WriteFile(path, []byte(text), 0o644)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	tree, err := List(dir)
	if err != nil {
		t.Fatal(err)
	}
	return tree
}

// differences lists each range as PATH:OFFSET+LENGTH, and a difference without ranges as its whole span.
func differences(t *testing.T, direct, other files, rulesText string, ignores ...string) (found []string) {
	t.Helper()
	r := Reference{Tree: direct.tree(t)}
	for _, text := range ignores {
		ignore, err := ParseIgnore(text)
		if err != nil {
			t.Fatal(err)
		}
		r.Ignores = append(r.Ignores, ignore)
	}
	var err error
	if rulesText != "" {
		if r.Rules, err = rules.Load(files{"rules": rulesText}.tree(t).path("rules")); err != nil {
			t.Fatal(err)
		}
	}
	outcome, err := r.Compare(t.Context(), other.tree(t), true)
	if err != nil {
		t.Fatal(err)
	}
	for _, d := range outcome.Differences {
		if d.Ghosts {
			d.Path += " ghosts"
		}
		if d.Ranges == nil {
			d.Ranges = []Range{d.Range}
		}
		for _, r := range d.Ranges {
			found = append(found, fmt.Sprintf("%s:%d+%d", d.Path, r.Offset, r.Length))
		}
	}
	return found
}

func TestPlainFiles(t *testing.T) {
	long := strings.Repeat("x", chunk-1)
	direct := files{"a": "0123456789", "logs/run.log": "today", "big": long + "abc", "link": "-> a"}
	for _, c := range []struct {
		changes       files
		ignores, want []string
	}{
		{},
		{files{"a": "01X34Y6789"}, nil, []string{"a:2+4"}},
		{files{"a": "01X34Y6789"}, []string{"a:2+4"}, nil},
		{files{"a": "01X34Y6789"}, []string{"a:2+3"}, []string{"a:5+1"}},
		{files{"a": "01X34Y6789"}, []string{"./a: 0x3 + 1K"}, []string{"a:2+1"}},
		{files{"a": "01X34Y6789"}, []string{"b:0+10"}, []string{"a:2+4"}},
		{files{"a": "0123456789\x00"}, []string{"a:0+1M"}, []string{"a:0+0"}},
		{files{"big": "X" + long[1:] + "abC"}, nil, []string{"big:0+1", "big:1048577+1"}},
		{files{"big": strings.Repeat("Xxxxxxxxxx", 40) + long[400:] + "abc"}, nil, []string{"big:0+391"}},
		{files{"big": long + "ABc"}, nil, []string{"big:1048575+2"}},
		{files{"big": long + "ABc"}, []string{"big:1048575+2"}, nil},
		{files{"logs/run.log": "later", "logs/more": ""}, []string{"*.log"}, []string{"logs/more:0+0"}},
		{files{"logs/run.log": "later", "logs/more": ""}, []string{"logs/"}, nil},
		{files{"link": "-> big", "a": "-> big"}, nil, []string{"a:0+0", "link:0+0"}},
	} {
		if got := differences(t, direct, direct.with(c.changes), "", c.ignores...); !slices.Equal(got, c.want) {
			t.Errorf("%.20q, ignoring %q: %q, want %q", c.changes, c.ignores, got, c.want)
		}
	}
	if got := differences(t, files{"a": "", "b": ""}, files{"a": ""}, ""); !slices.Equal(got, []string{"b:0+0"}) {
		t.Errorf("a missing file: %q", got)
	}
}

func TestThroughRules(t *testing.T) {
	const rule = `[[array]]
file = "all"
global = [4, 2]
grid = [2, 1]
element = 1
order = "fortran"
rank_order = "fortran"
`
	const plain, shared = rule + `blocks = "b.{rank}"` + "\n", rule + `blocks = "b"`
	const halo = plain + "halo = [1, 0]\nedge = \"periodic\""
	blocks, global := files{"b.0": "abef", "b.1": "cdgh"}, files{"all": "abcdefgh"}
	ghosts := files{"b.0": "dabchefg", "b.1": "bcdafghe"}
	// With a record for each row, markers cut the run of ghosts between the two rows.
	record := func(s string) string { return "\x04\x00\x00\x00" + s + "\x04\x00\x00\x00" }
	records := files{"b.0": record("dabc") + record("?efg"), "b.1": record("bcd?") + record("fXhe")}
	for name, c := range map[string]struct {
		rules         string
		direct, other files
		want          []string
	}{
		"equal":           {plain, blocks, global, nil},
		"a wrong site":    {plain, blocks, files{"all": "abcdefXh"}, []string{"b.1:2+1"}},
		"the wrong order": {plain, blocks, files{"all": "abefcdgh"}, []string{"b.0:2+2", "b.1:0+2"}},
		"a short file":    {plain, blocks, files{"all": "abcdefg"}, []string{"b.0:0+0", "b.1:0+0"}},
		"never published": {plain, blocks, files{}, []string{"b.0:0+0", "b.1:0+0"}},
		"old blocks":      {plain, blocks, global.with(files{"b.0": "old!"}), nil},
		"one shared file": {shared, files{"b": "abefcdgh"}, files{"all": "abcdefXh"}, []string{"b:6+1"}},
		"true ghosts":     {halo, ghosts, global, nil},
		"stale ghosts":    {halo, ghosts.with(files{"b.1": "bcd?fgh?"}), global, []string{"b.1 ghosts:3+5"}},
		"between ghosts":  {halo, ghosts, files{"all": "aXcdYfgh"}, []string{"b.0:2+4", "b.1 ghosts:0+8"}},
		"in records":      {halo + "\nrecords = 2", records, global, []string{"b.0 ghosts:16+1", "b.1:17+1", "b.1 ghosts:7+1"}},
		"a kept copy":     {`keep_previous = ["k"]`, files{"k": "new", "l": ""}, files{"k": "new", "k.prev": "old", "l": "", "l.prev": ""}, []string{"l.prev:0+0"}},
		"a header":        {plain + "offset = 2", blocks.with(files{"all": "HH"}), files{"all": "HXabcdefgh"}, []string{"all:1+1"}},
	} {
		if got := differences(t, c.direct, c.other, c.rules); !slices.Equal(got, c.want) {
			t.Errorf("%s: %q, want %q", name, got, c.want)
		}
	}
}

func TestBadIgnores(t *testing.T) {
	for _, text := range []string{"", "a:12", "a:1+", "a:1+0", "a:-1+4", "a:1-4", ":1+4", "/abs", "[", "a:7E+7E"} {
		if _, err := ParseIgnore(text); err == nil {
			t.Errorf("%q was accepted", text)
		}
	}
	for text, name := range map[string]string{"a:b": "a:b", "at 12[:]30": "at 12:30", "12:30*": "12:30.log"} {
		if i, err := ParseIgnore(text); err != nil || !ignoresAll([]Ignore{i}, name) {
			t.Errorf("%q does not cover %q: %v", text, name, err)
		}
	}
}

func FuzzParseIgnore(f *testing.F) {
	f.Add("out/*.dat:0x10+4K")
	f.Fuzz(func(t *testing.T, text string) {
		if i, err := ParseIgnore(text); err == nil {
			if i.offset < 0 || i.offset+i.length < i.offset {
				t.Fatalf("%q gave the range %d+%d", text, i.offset, i.length)
			}
			markIgnored([]Ignore{i}, "out/a.dat", make([]byte, 64), 8)
		}
	})
}

func TestJoiningKeepsEachRange(t *testing.T) {
	of := func(ranges ...Range) (d Difference) {
		for _, r := range ranges {
			d.add(r)
		}
		return d
	}
	d := of(Range{4, 4}, Range{900, 2}).Join(of(Range{2, 3}, Range{5, 1}, Range{500, 1}))
	if !slices.Equal(d.Ranges, []Range{{2, 6}, {500, 1}, {900, 2}}) || d.Range != (Range{2, 900}) {
		t.Errorf("%+v", d)
	}
	if d = d.Join(Difference{Range: Range{100, 1000}}); d.Ranges != nil || d.Range != (Range{2, 1098}) {
		t.Errorf("with a difference in too many places: %+v", d)
	}
}

func FuzzParseCommand(f *testing.F) {
	f.Add(`a[:]b*:cmp "{a}" '{b}' \{a} | cut -d: -f1`)
	f.Fuzz(func(t *testing.T, text string) {
		if c, err := ParseCommand(text); err == nil && (c.script == "" || c.glob == "") {
			t.Fatalf("%q gave %+v", text, c)
		}
	})
}
