package description

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
)

func describe(payload string) *Description {
	return &Description{Global: []int64{int64(len(payload))}, Order: C, Element: 1, Checksum: bySite([]byte(payload), 1, 0)}
}

func newDir(t *testing.T, fault backing.Fault, files map[string]string) *backing.Dir {
	dir, err := backing.OpenDir(t.TempDir(), backing.Options{Fault: fault})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { dir.Close() })
	for name, text := range files {
		if err := os.WriteFile(filepath.Join(dir.Path(), name), []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

// Failing one call is an error that Publish can handle. Failing all from there on is a crash.
func TestNoFailureMakesADescriptionLie(t *testing.T) {
	older, err := describe("older").Encode()
	if err != nil {
		t.Fatal(err)
	}
	for _, crash := range []bool{false, true} {
		for at, reached := 1, true; reached; at++ {
			calls := 0
			dir := newDir(t, func(backing.Op, string) error {
				if calls++; calls == at || crash && calls > at {
					return unix.EIO
				}
				return nil
			}, map[string]string{"f": "older", "f.json": string(older), "hidden": "newer"})
			published := Publish(dir, "hidden", "f", describe("newer"), nil)
			reached = calls >= at

			file, _ := os.ReadFile(filepath.Join(dir.Path(), "f"))
			text, undescribed := os.ReadFile(filepath.Join(dir.Path(), "f.json"))
			want, _ := describe(string(file)).Encode()
			switch {
			case string(file) != "older" && string(file) != "newer", undescribed == nil && !bytes.Equal(text, want):
				t.Errorf("crash %v at call %d left %q with %s", crash, at, file, text)
			case published != nil && !reached, published == nil && (string(file) != "newer" || undescribed != nil):
				t.Errorf("crash %v at call %d of %d returned %v, and left %q, %v", crash, at, calls, published, file, undescribed)
			case !crash && string(file) == "older" && undescribed != nil:
				t.Errorf("an error at call %d lost the older description", at)
			}
		}
	}
}

func TestAnotherProgramsJSONIsLeftAlone(t *testing.T) {
	for _, text := range []string{`{"steps": 3}`, "[" + strings.Repeat("1,", large) + "1]"} {
		dir := newDir(t, nil, map[string]string{"f.json": text, "hidden": "newer"})
		if d, err := Read(dir, "f"); d != nil || err != nil {
			t.Errorf("read %v, %v", d, err)
		}
		if err := Publish(dir, "hidden", "f", describe("newer"), nil); !errors.Is(err, unix.EEXIST) {
			t.Errorf("published: %v", err)
		}
		removed := Remove(dir, "f")
		if got, err := dir.ReadFile("f.json", MaxSize); string(got) != text || removed != nil {
			t.Errorf("it became %.20q: %v, %v", got, removed, err)
		}
	}
}

func TestALargeDescriptionComesBack(t *testing.T) {
	dir, d := newDir(t, nil, map[string]string{"hidden": "x"}), describe("x")
	d.Grid, d.Prefixes = []int64{1}, [][]byte{noise(1, 2*large)}
	if err := Publish(dir, "hidden", "f", d, nil); err != nil {
		t.Fatal(err)
	}
	if got, err := Read(dir, "f"); err != nil || got == nil || !bytes.Equal(got.Prefixes[0], d.Prefixes[0]) {
		t.Errorf("read back: %v", err)
	}
}
