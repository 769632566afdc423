package lustre

import (
	"bytes"
	"encoding/hex"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/lexfs/lexfs/layout"
)

const kib, mib, gib = 1 << 10, 1 << 20, 1 << 30

var vectors = map[string][]component{
	"plain":       {{end: endOfFile, size: mib, count: 2, instantiated: true}},
	"overstriped": {{end: endOfFile, size: 16 * mib, count: 4, pool: "capacity", overstriped: true, instantiated: true}},
	"progressive": {
		{end: 256 * kib, size: 256 * kib, onMDT: true},
		{start: 256 * kib, end: 8 * mib, size: mib, count: 1, pool: "performance", instantiated: true},
		{start: 8 * mib, end: endOfFile, size: mib, count: allOSTs, pool: "capacity"},
	},
	"extending": {
		{end: 256 * kib, size: 256 * kib, onMDT: true},
		{start: 256 * kib, end: 8 * mib, size: mib, count: 1, pool: "performance"},
		{start: 8 * mib, end: 128 * gib, size: mib, count: 1, pool: "capacity"},
		{start: 128 * gib, end: endOfFile, size: mib, count: 8, pool: "capacity"},
	},
	"request": {{end: endOfFile, size: 16 * mib, count: 8, pool: "capacity"}},
}

// vector returns a layout that was built from Lustre's own structure definitions.
func vector(t testing.TB, name string) []byte {
	t.Helper()
	text, err := os.ReadFile("testdata/" + name + ".hex")
	if err != nil {
		t.Fatal(err)
	}
	b, err := hex.DecodeString(strings.Join(strings.Fields(string(text)), ""))
	if err != nil {
		t.Fatal(err)
	}
	return b
}

func TestVectors(t *testing.T) {
	for name, want := range vectors {
		b := vector(t, name)
		if got, err := parse(b); err != nil || !got.equal(lov{want, 1}) {
			t.Errorf("%s: got %+v, %v", name, got, err)
		}
		for n := range b {
			if got, err := parse(b[:n]); err == nil && got.equal(lov{want, 1}) {
				t.Errorf("%s: the first %d bytes pass for the whole", name, n)
			}
		}
	}
}

func TestRequestIsWhatLfsSends(t *testing.T) {
	if got := encode(vectors["request"]); !bytes.Equal(got, vector(t, "request")) {
		t.Errorf("got %x", got)
	}
	// A composite has the magic and the bodies of this template.
	template, got := vector(t, "extending"), encode(vectors["extending"][1:])
	if !bytes.Equal(got[:4], template[:4]) || !bytes.Equal(got[len(got)-sizeV3:], template[592:640]) {
		t.Errorf("got %x", got)
	}
}

func TestWritesGoToTheBestMirror(t *testing.T) {
	for name, c := range map[string]struct {
		flags [3]uint32
		ids   bool
		want  int
	}{
		"the first":     {[3]uint32{}, true, 1},
		"without ids":   {[3]uint32{0, flagPreferWrite}, false, 2},
		"not stale":     {[3]uint32{flagStale | flagPreferWrite}, true, 2},
		"not parity":    {[3]uint32{flagStale, flagParity}, true, 3},
		"the preferred": {[3]uint32{0, 0, flagPreferWrite}, true, 3},
	} {
		var mirrors []component
		for i := range 3 {
			mirrors = append(mirrors, component{end: endOfFile, size: mib, count: i + 1})
		}
		b := encode(mirrors)
		for i, flags := range c.flags {
			if c.ids {
				le.PutUint32(b[sizeComposite+i*sizeEntry:], uint32(i+1)<<16|1)
			}
			le.PutUint32(b[sizeComposite+i*sizeEntry+4:], flags)
		}
		if got, err := parse(b); err != nil || !got.equal(lov{mirrors[c.want-1 : c.want], 3}) {
			t.Errorf("%s: got %+v, %v", name, got, err)
		}
	}
}

func TestUnknownLayoutsAreNamed(t *testing.T) {
	for _, c := range []struct {
		vector string
		at     int
		value  uint32
		want   string
	}{
		{"plain", 0, 0x0BD70BD0, "unknown kind"},
		{"progressive", 280, 0x0BD70BD0, "unknown kind"},
		{"plain", 4, 0x80000001, "archive"},
		{"plain", 4, 0x801, "pattern 0x801"},
		{"plain", 24, 1000, "malformed"},
		{"plain", 28, 2001, "malformed"},
		{"progressive", 88, 0x50000, "malformed"},    // a gap
		{"progressive", 56, 0xFFFFFFF0, "malformed"}, // a body outside the layout
		{"progressive", 36, flagExtension, "malformed"},
	} {
		b := vector(t, c.vector)
		le.PutUint32(b[c.at:], c.value)
		if _, err := parse(b); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v: got %v", c, err)
		}
	}
}

func TestOnlyCertainCountsReachPlacement(t *testing.T) {
	for _, c := range []struct {
		component
		want int
	}{
		{component{count: 16, instantiated: true, pool: "p"}, 16},
		{component{count: 16, overstriped: true, pool: "p"}, 16},
		{component{count: 4}, 4},
		{component{count: 16}, 8},
		{component{count: 4, pool: "p"}, 0},
		{component{count: allOSTs}, 0},
		{component{count: allOSTs - 1, overstriped: true}, 0},
	} {
		if got := (lov{components: []component{c.component}}).geometry(8)[0].Count; got != c.want {
			t.Errorf("%+v: got %d", c, got)
		}
	}
}

func TestFlagsAreChecked(t *testing.T) {
	for _, s := range []Striping{{}, {Keep: true}, {Count: -1}, {Count: 2000, Size: 192 * kib, Pool: "flash_2-a"}} {
		if err := s.Check(); err != nil {
			t.Errorf("%+v: %v", s, err)
		}
	}
	for _, s := range []Striping{{Keep: true, Count: 1}, {Count: -2}, {Count: 2001}, {Size: 4e6}, {Size: 4 * gib},
		{Pool: "fs.flash"}, {Pool: "sixteen_letters_"}, {Pool: "a\n"}} {
		if err := s.Check(); err == nil || !strings.Contains(err.Error(), "--stripe-") {
			t.Errorf("%+v: got %v", s, err)
		}
	}
}

func FuzzParse(f *testing.F) {
	for name := range vectors {
		f.Add(vector(f, name))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		l, err := parse(b)
		if err != nil {
			return
		}
		var end int64
		for _, c := range l.components {
			if c.start != end || c.end <= c.start {
				t.Fatalf("the components do not tile the file: %+v", l)
			}
			end = c.end
		}
		p := layout.Striped(4*mib, 3, 1, l.geometry(8))
		if err := p.Check(); err != nil || describe(l.components) == "" {
			t.Fatalf("%+v: %v", l, err)
		}
		for _, c := range l.components {
			if owner := p.Owner(c.start / p.Extent); owner < 0 || owner >= 3 {
				t.Fatalf("%+v: owner %d", l, owner)
			}
		}
		want := Striping{Nodes: 3, Extent: 4 * mib}.request(l)
		if got, err := parse(encode(want)); err != nil || !slices.Equal(got.components, want) {
			t.Fatalf("%+v came back as %+v, %v", want, got, err)
		}
	})
}
