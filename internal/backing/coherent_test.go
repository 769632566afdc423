package backing

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing/lustre"
)

func TestAFreshStatAgreesWithLstat(t *testing.T) {
	file := filepath.Join(t.TempDir(), "f")
	if err := os.WriteFile(file, make([]byte, 5000), 0o640); err != nil {
		t.Fatal(err)
	}
	if err := os.Symlink("f", file+".link"); err != nil {
		t.Fatal(err)
	}
	for _, name := range []string{file, file + ".link", filepath.Dir(file), file + ".absent"} {
		var got, want unix.Stat_t
		gotErr, wantErr := statAt(lustre.Linux{}, 0, everything, unix.AT_FDCWD, name, &got), unix.Lstat(name, &want)
		if got != want || !errors.Is(gotErr, wantErr) {
			t.Errorf("%s: got %+v, %v; want %+v, %v", name, got, gotErr, want, wantErr)
		}
	}
}
