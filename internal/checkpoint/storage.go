package checkpoint

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"sync/atomic"
	"time"

	"github.com/cespare/xxhash/v2"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/geometry"
	"github.com/lexfs/lexfs/internal/checkpoint/home"
	"github.com/lexfs/lexfs/internal/checkpoint/partial"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/checkpoint/spans"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle"
)

// storage is home.Storage over shuffle and the backing directory.
type storage struct {
	*MountConfig
	array     *rules.Array
	published atomic.Uint64 // counts the files, since a new one may get the inode and the time of an old

	// The last file that was described, so that a restart reads its description only once. The home's lock
	// guards them.
	stamps    [2]stamp
	described uint64 // published, at the time
	source    *home.Source
}

type stamp struct {
	ino   uint64
	size  int64
	ctime unix.Timespec
}

func (s *storage) Stat(file string) (unix.Stat_t, error) { return s.Node.Stat(file) }

func (s *storage) Create(file string, mode uint32) (home.Hidden, error) {
	if err := errors.Join(description.CheckTarget(s.Backing, file), s.makeDir(path.Dir(file))); err != nil {
		return nil, err
	}
	h := &hidden{storage: s, final: file, name: partial.Name(s.Job, file)}
	var err error
	if h.file, err = s.openHidden(s.array, file, h.name, unix.O_CREAT|unix.O_EXCL, mode); err != nil {
		return nil, err
	}
	return h, nil
}

func (c *MountConfig) openHidden(a *rules.Array, file, hidden string, flags int, mode uint32) (*shuffle.Handle, error) {
	o := shuffle.OpenOptions{Name: file, Blocks: true}
	if c.RowsPlacement {
		o.Rows = a.Rows()
	}
	return c.Node.Open(hidden, flags|unix.O_RDWR, mode, o)
}

func (s *storage) makeDir(dir string) error {
	if _, err := s.Backing.Stat(dir); dir == "." || !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := s.makeDir(path.Dir(dir)); err != nil {
		return err
	}
	if err := s.Backing.Mkdir(dir, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return s.Backing.SyncDir(path.Dir(dir))
}

func (s *storage) Describe(file string, st unix.Stat_t) (*home.Source, error) {
	text, _ := s.Backing.Stat(file + description.Suffix) // Read tells of any error that matters
	now := [2]stamp{{st.Ino, st.Size, st.Ctim}, {text.Ino, text.Size, text.Ctim}}
	if s.source != nil && s.stamps == now && s.described == s.published.Load() {
		return s.source, nil
	}
	if !regular(st) {
		return nil, errors.New("it is not a regular file; use a hard link, or a rule that names the file itself")
	}
	published := s.published.Load()
	d, err := description.Read(s.Backing, file)
	if err != nil {
		return nil, err
	}
	prefix, err := s.array.Agree(d, st.Size)
	if err != nil {
		return nil, err
	}
	if s.array.Npy {
		if err := s.withFile(file, unix.O_RDONLY, func(f *shuffle.Handle) error { return s.array.Outline().CheckHeader(readerAt{f}) }); err != nil {
			return nil, err
		}
	}
	source := &home.Source{Prefix: prefix}
	var sum description.Checksum
	if d != nil {
		sums := *d
		sums.Prefixes = nil // the home keeps the check for longer than it needs these
		source.Check, sum = sums.CheckSums, d.Checksum
	}
	version := now
	if s.array.Offset > 0 {
		version[0].ctime = unix.Timespec{} // writing the header must not start the check of the payload afresh
	}
	source.Version = xxhash.Sum64(fmt.Append(nil, version, sum))
	s.stamps, s.source, s.described = now, source, published
	return source, nil
}

func (s *storage) Digits(file string) int {
	if d, _ := description.Read(s.Backing, file); d != nil { // a damaged one is refused on reading
		return d.RankDigits
	}
	return 0
}

// withFile opens a file through shuffle for the time of one call.
func (c *MountConfig) withFile(name string, flags int, do func(*shuffle.Handle) error) error {
	file, err := c.Node.Open(name, flags, 0, shuffle.OpenOptions{})
	if err != nil {
		return err
	}
	return errors.Join(do(file), file.Release())
}

// pour passes some bytes of a rank's block from a file to a sink, as if they were written to a hidden file.
func (s *storage) pour(name string, hidden bool, rank int64, part spans.Set, sink geometry.Sink) error {
	draft, err := s.array.Draft(rank)
	shape := draft
	if err == nil && !hidden {
		shape, err = s.array.Block(rank)
	}
	if err != nil {
		return err
	}
	buf, prefix := make([]byte, min(part.End(), copySize)), make([]byte, s.array.Prefix)
	return s.withFile(name, unix.O_RDONLY, func(file *shuffle.Handle) error {
		for _, span := range part {
			for off := span[0]; off < span[1]; off += copySize {
				p := buf[:min(span[1]-off, copySize)]
				if _, err := shape.Read(off, p, prefix, sparse(file)); err != nil {
					return err
				}
				if err := draft.Write(off, p, sink); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

func (s *storage) SumBlock(name string, hidden bool, rank int64, part spans.Set) (description.Sums, error) {
	summer := s.array.Outline().NewSummer()
	err := s.pour(name, hidden, rank, part, summing(summer.Add))
	return summer.Sums(), err
}

func (s *storage) CopyBlock(from, to string, rank int64) error {
	file, err := s.openHidden(s.array, to, to, 0, 0)
	if err != nil {
		return err
	}
	sink := summing(nil)
	sink.Sites = file.Write
	return errors.Join(s.pour(from, true, rank, spans.Set{{0, s.array.BlockSize(rank)}}, sink), file.Close(), file.Release())
}

func (s *storage) ReadHeader(name string) (h home.Header, err error) {
	err = s.withFile(name, unix.O_RDONLY, func(file *shuffle.Handle) error {
		st, err := file.Stat()
		h = home.Header{Bytes: make([]byte, s.array.Offset), Mtime: st.Mtim, Payload: st.Size > s.array.Offset}
		return errors.Join(err, sparse(file)(layout.Identity, 0, h.Bytes))
	})
	return h, ifPresent(err)
}

// WriteHeader also puts the file's time back, by which lexfs check --latest goes.
func (s *storage) WriteHeader(name string, h home.Header) error {
	err := s.writeHeaderAs(name, h, shuffle.OpenOptions{})
	if errors.Is(err, unix.EROFS) { // a node that has stopped takes only the writes of checkpoints
		err = s.writeHeaderAs(name, h, shuffle.OpenOptions{Blocks: true})
	}
	return err
}

func (s *storage) writeHeaderAs(name string, h home.Header, o shuffle.OpenOptions) error {
	file, err := s.Node.Open(name, unix.O_WRONLY, 0, o)
	if err != nil {
		return ifPresent(err)
	}
	err = errors.Join(file.Write(layout.Identity, 0, h.Bytes), file.Close(), file.Sync())
	if err == nil && h.Mtime != (unix.Timespec{}) {
		_ = file.Inode().SetTimes(unix.Timespec{Nsec: unix.UTIME_OMIT}, h.Mtime) // only its owner may
	}
	return ifPresent(errors.Join(err, file.Release()))
}

func (s *storage) ShowHeader(name string, header []byte) (restored func(), err error) {
	if restored, err = s.Node.MarkInFlight(name); err != nil {
		return func() {}, ifPresent(err)
	}
	if err = s.WriteHeader(name, home.Header{Bytes: header}); err != nil {
		restored() // nothing was written, or else the error has stuck to the file
	}
	return restored, err
}

// MarkUnfinished gives the file a description of all that it should hold.
func (s *storage) MarkUnfinished(file string) error {
	if _, err := s.Backing.Stat(file + description.Suffix); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return description.Add(s.Backing, partial.Name(s.Job, file), file, s.array.Outline())
}

func (s *storage) Remove(file string) error {
	// The description goes first, so that a crash cannot leave it to the next file of that name.
	if err := description.Remove(s.Backing, file); err != nil {
		return err
	}
	return ifPresent(s.Node.Unlink(file))
}

// awaitClosed fails if a file is open for writing. It allows for the kernel telling of a last close only
// after the application has gone on.
func (c *MountConfig) awaitClosed(file string) error {
	for pause := time.Millisecond; ; pause *= 2 {
		open, err := c.Node.Writing(file)
		if err != nil || !open {
			return ifPresent(err)
		}
		if pause > 2*time.Second {
			return fmt.Errorf("%s is open for writing; close it first: %w", file, unix.EBUSY)
		}
		time.Sleep(pause)
	}
}

// ifPresent drops the error that a name does not exist.
func ifPresent(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
