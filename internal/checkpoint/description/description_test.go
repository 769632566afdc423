package description

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"reflect"
	"strings"
	"testing"
)

func sample(t testing.TB, version int) []byte {
	text, err := os.ReadFile(fmt.Sprintf("testdata/version%d.json", version))
	if err != nil {
		t.Fatal(err)
	}
	return text
}

// The sample's checksum was computed with Python's zlib.
func TestVersion1StaysReadable(t *testing.T) {
	payload := make([]byte, 6*5*4*8)
	for i := range payload {
		payload[i] = byte(i*7 + i/251)
	}
	sum := NewAccumulator(8)
	sum.Add(0, payload)
	want := &Description{
		Global: []int64{6, 5, 4}, Order: Fortran, Element: 8, Offset: 13, Checksum: sum.Sum(),
		Grid: []int64{2, 1, 1}, RankOrder: C, Cuts: [][]int64{{2, 4}, {5}, {4}},
		Prefixes: [][]byte{[]byte("rank0"), []byte("rank1")},
	}
	got, err := Parse(sample(t, 1))
	if err != nil || !reflect.DeepEqual(got, want) || got.Size() != 13+960 {
		t.Fatalf("got %+v, %v; want %+v", got, err, want)
	}
	if text, err := want.Encode(); err != nil || !bytes.Equal(text, sample(t, 1)) {
		t.Fatalf("encoded as %s, %v", text, err)
	}
}

func TestVersion2StaysReadable(t *testing.T) {
	file := make([]byte, 13+960+8)
	for i := range file {
		file[i] = byte(i*7 + i/251)
	}
	d, err := Parse(sample(t, 2))
	if err != nil || d.Size() != int64(len(file)) {
		t.Fatalf("got %+v, %v", d, err)
	}
	if sums, err := SumParts(bytes.NewReader(file), d); err != nil || d.CheckSums(sums) != nil {
		t.Errorf("the sums are %v, %v; want those of %+v", sums, err, d.Parts)
	}
	if text, err := d.Encode(); err != nil || !bytes.Equal(text, sample(t, 2)) {
		t.Errorf("encoded as %s, %v", text, err)
	}
	for from, to := range map[string]string{"973": "972", ">f4": "c16", `"parts"`: `"other"`, `"version": 2`: `"version": 1`, `"order"`: `"header": "npy", "order"`, `"suma": "`: `"suma": "0", "was": "`} {
		if _, err := Parse(bytes.Replace(sample(t, 2), []byte(from), []byte(to), 1)); !errors.Is(err, ErrDamaged) {
			t.Errorf("with %s for %s: %v", to, from, err)
		}
	}
}

func TestParseSaysWhatIsWrong(t *testing.T) {
	text := string(sample(t, 1))
	edit := func(from, to string) string { return strings.Replace(text, from, to, 1) }
	for _, c := range []struct {
		name, text string
		want       error
	}{
		{"saved on Windows", "\uFEFF" + strings.ReplaceAll(text, "\n", "\r\n"), nil},
		{"another program's object", `{"format": 3}`, ErrForeign},
		{"another program's lines", "{\"step\": 1}\n{\"step\": 2}\n", ErrForeign},
		{"a mention of ours", `{"note": "lexfs-array"}`, ErrForeign},
		{"empty", "", ErrDamaged},
		{"cut short", text[:len(text)/2], ErrDamaged},
		{"newer", edit(`"version": 1`, `"version": 3`), ErrVersion},
		{"no checksum", edit("scidac", "other"), ErrDamaged},
		{"half a checksum", edit("sumb", "other"), ErrDamaged},
		{"no element", edit(`"element": 8`, `"element": 0`), ErrDamaged},
		{"overflow", edit(`"element": 8`, `"element": 4611686018427387904`), ErrDamaged},
		{"negative offset", edit("13", "-13"), ErrDamaged},
		{"unknown order", edit("fortran", "z"), ErrDamaged},
		{"a prefix too many", edit(`"cmFuazA=",`, `"cmFuazA=", "cmFuazA=",`), ErrDamaged},
	} {
		if _, err := Parse([]byte(c.text)); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", c.name, err, c.want)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(sample(f, 1))
	f.Add(sample(f, 2))
	f.Fuzz(func(t *testing.T, text []byte) {
		d, err := Parse(text)
		if err != nil {
			return
		}
		encoded, err := d.Encode()
		if err != nil {
			t.Fatal(err)
		}
		again, err := Parse(encoded)
		if err != nil || d.Size() < 1 || again.Size() != d.Size() || again.Checksum != d.Checksum {
			t.Fatalf("%+v came back as %+v, %v", d, again, err)
		}
	})
}
