package description

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"regexp"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
)

// Publish gives a finished file its final name and its description. The caller has synced the file, which
// lies under the name hidden. Rename moves it; nil stands for a plain rename.
//
// A crash at any step leaves the old file or the new one, whole, with its own description or with none.
// In the last case both descriptions are still there, under names that begin with hidden. An error before
// the file has moved puts the old description back and leaves the hidden file to the caller.
func Publish(dir *backing.Dir, hidden, file string, d *Description, rename func(from, to string) error) error {
	if rename == nil {
		rename = func(from, to string) error { return dir.Rename(from, to, 0) }
	}
	if err := CheckTarget(dir, file); err != nil {
		return err
	}
	final, fresh, aside := file+Suffix, extend(hidden, Suffix), extend(hidden, ".old"+Suffix)
	if err := write(dir, hidden, fresh, d); err != nil {
		return errors.Join(err, ifPresent(dir.Unlink(fresh)))
	}

	// The syncs between the renames keep a crash from storing them out of order.
	parent := path.Dir(file)
	err := dir.Rename(final, aside, 0)
	replacing := err == nil
	if replacing {
		err = dir.SyncDir(parent)
	}
	if err = ifPresent(err); err == nil {
		err = rename(hidden, file)
	}
	if err != nil {
		// A rename can report an error and still have happened, and then the old description would lie.
		if _, moved := dir.Stat(hidden); replacing && moved == nil {
			err = errors.Join(err, dir.Rename(aside, final, 0))
		}
		return err
	}
	if err = dir.SyncDir(parent); err == nil {
		err = dir.Rename(fresh, final, 0)
	}
	if err != nil {
		return fmt.Errorf("%s is whole, but its description is still called %s: %w", file, fresh, err)
	}
	if replacing {
		err = dir.Unlink(aside)
	}
	return errors.Join(err, dir.SyncDir(parent))
}

// Add describes a file that has no description. The text is first written under a name that begins with hidden.
func Add(dir *backing.Dir, hidden, file string, d *Description) error {
	fresh := extend(hidden, Suffix)
	err := write(dir, file, fresh, d)
	if err == nil {
		err = dir.Rename(fresh, file+Suffix, 0)
	}
	if err != nil {
		return errors.Join(err, ifPresent(dir.Unlink(fresh)))
	}
	return dir.SyncDir(path.Dir(file))
}

// extend adds a suffix to a name, shortening the name if the two would be too long.
func extend(name, suffix string) string {
	dir, base := path.Split(name)
	return dir + base[:min(len(base), unix.NAME_MAX-len(suffix))] + suffix
}

// write stores the description of a file under the given name, readable by the same people.
func write(dir *backing.Dir, file, name string, d *Description) error {
	text, err := d.Encode()
	if err != nil {
		return err
	}
	st, err := dir.Stat(file)
	if err != nil {
		return err
	}
	if err := ifPresent(dir.Unlink(name)); err != nil {
		return err
	}
	f, err := dir.Open(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, st.Mode&0o666)
	if err != nil {
		return err
	}
	if _, err = f.WriteAt(text, 0); err == nil {
		err = f.Sync()
	}
	return errors.Join(err, f.Close())
}

// CheckTarget reports why Publish would refuse a final name, so that a caller can fail before it writes.
func CheckTarget(dir *backing.Dir, file string) error {
	if st, err := dir.Stat(file); err == nil && st.Mode&unix.S_IFMT == unix.S_IFDIR {
		return fmt.Errorf("%s: %w; move it away or change the rule's file", file, unix.EISDIR)
	}
	switch _, err := load(dir, file); {
	case errors.Is(err, ErrForeign):
		return fmt.Errorf("%s%s is in the way of the description (%w): it is %w; move it away or change the rule's file",
			file, Suffix, unix.EEXIST, ErrForeign)
	case errors.Is(err, ErrDamaged), errors.Is(err, ErrVersion):
		return nil
	default:
		return ifPresent(err)
	}
}

// Read returns a file's description, or nil if it has none.
func Read(dir *backing.Dir, file string) (*Description, error) {
	d, err := load(dir, file)
	if errors.Is(err, ErrForeign) || errors.Is(err, unix.ENAMETOOLONG) {
		return nil, nil
	}
	return d, ifPresent(err)
}

// Remove durably drops the description of a file that is about to change or has gone. It leaves alone
// whatever is not certainly a description.
func Remove(dir *backing.Dir, file string) error {
	d, err := Read(dir, file)
	if errors.Is(err, ErrDamaged) {
		return nil
	}
	if d == nil && !errors.Is(err, ErrVersion) {
		return err
	}
	if err := ifPresent(dir.Unlink(file + Suffix)); err != nil {
		return err
	}
	return dir.SyncDir(path.Dir(file))
}

// large is the size above which a file is read whole only if its beginning names our format.
const large = 64 << 10

// readingLarge keeps a directory of large descriptions from being in memory all at once.
var readingLarge sync.Mutex

// Is reports whether a file claims to be a description, from its first few kilobytes.
func Is(dir *backing.Dir, name string) (bool, error) {
	f, err := dir.Open(name, os.O_RDONLY, 0)
	if err != nil {
		return false, err
	}
	defer f.Close()
	start := make([]byte, 4<<10)
	n, err := f.ReadAt(start, 0)
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return claim.Match(start[:n]), err
}

var claim = regexp.MustCompile(`"format"\s*:\s*"` + format + `"`)

func load(dir *backing.Dir, file string) (*Description, error) {
	name := file + Suffix
	st, err := dir.Stat(name)
	if err != nil {
		return nil, err
	}
	if st.Mode&unix.S_IFMT != unix.S_IFREG || st.Size > MaxSize {
		return nil, ErrForeign
	}
	if st.Size > large {
		if ours, err := Is(dir, name); !ours {
			return nil, cmp.Or(err, ErrForeign)
		}
		readingLarge.Lock()
		defer readingLarge.Unlock()
	}
	f, err := dir.Open(name, os.O_RDONLY, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	// The size is only a hint, since another file may have taken the name.
	text := bytes.NewBuffer(make([]byte, 0, st.Size+bytes.MinRead))
	if _, err := text.ReadFrom(io.NewSectionReader(f, 0, MaxSize+1)); err != nil {
		return nil, err
	}
	d, err := Parse(text.Bytes())
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return d, nil
}

// ifPresent drops the error that a name does not exist.
func ifPresent(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
