package checkpoint

import (
	"errors"
	"os"
	"strings"

	"github.com/cespare/xxhash/v2"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/home"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/wire"
)

// ioSize is the st_blksize of a block, by which stdio and Fortran runtimes size their buffers.
const ioSize = 1 << 20

// IsBlock reports whether a path is a block name, whether or not the block exists.
func (m *Mount) IsBlock(path string) bool {
	_, ok := m.config.Rules.Match(path)
	return ok
}

// real returns what the backing directory itself has under a block's name.
func (m *Mount) real(path string) (unix.Stat_t, bool, error) {
	st, err := m.config.Backing.Stat(path)
	return st, err == nil, ifPresent(err)
}

// noteReal remembers what a lookup found, so that the open which follows need not ask the backing again.
func (m *Mount) noteReal(path string, st unix.Stat_t) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if regular(st) {
		m.reals[path] = st.Ino
	} else {
		delete(m.reals, path)
	}
}

func (m *Mount) knownReal(path string) (file home.RealFile) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if ino, ok := m.reals[path]; ok {
		file = home.RealFile{Path: path, Ino: ino}
	}
	return file
}

func regular(st unix.Stat_t) bool { return st.Mode&unix.S_IFMT == unix.S_IFREG }

// Stat is lstat(2) of a block name. A real file of that name shows unless the block is being written.
func (m *Mount) Stat(path string) (unix.Stat_t, error) {
	st, real, err := m.real(path)
	name, ok := m.config.Rules.Match(path)
	if ok && err == nil {
		m.noteReal(path, st)
	}
	if err != nil || real && !regular(st) {
		return st, err
	}
	if ok && name.Err == nil {
		found, err := m.look(home.LookRequest{Target: m.target(name)}, false)
		if err != nil {
			return st, m.explain(path, err)
		}
		if found.Exists && (!real || !found.Published) {
			return attributes(name, found), nil
		}
	}
	if !real {
		return st, unix.ENOENT
	}
	return m.config.Node.Stat(path)
}

var uid, gid = uint32(os.Geteuid()), uint32(os.Getegid())

func attributes(name rules.Name, found home.LookReply) unix.Stat_t {
	const spread = 0x9E3779B97F4A7C15
	t, sectors := unix.NsecToTimespec(found.Mtime), (found.Size+511)/512
	if found.Published {
		// du counts the bytes under the final name. Archivers would take a file with no sectors for one large hole.
		sectors = 1
	}
	return unix.Stat_t{
		Ino:  (xxhash.Sum64String(name.File)+uint64(name.Rank)*spread)>>2 | 1<<62,
		Mode: unix.S_IFREG | found.Mode, Nlink: 1, Uid: uid, Gid: gid,
		Size: found.Size, Blksize: ioSize, Blocks: sectors,
		Atim: t, Mtim: t, Ctim: t,
	}
}

// Unlink is unlink(2) for any name. Of a block name it removes what Stat shows.
func (m *Mount) Unlink(path string) error {
	if !m.IsBlock(path) {
		return m.unlinkOrdinary(path)
	}
	return m.explain(path, m.unlink(path))
}

func (m *Mount) unlink(path string) error {
	name, found, real, err := m.identify(path)
	switch {
	case err != nil:
		return err
	case real:
		if name.Array != nil && name.Err == nil && !found.Exists {
			if _, err := askHome(m, methodMayUnlinkReal, m.target(name)); err != nil {
				return err
			}
		}
		return m.config.Node.Unlink(path)
	case !found.Exists:
		return unix.ENOENT
	}
	_, err = askHome(m, methodUnlink, m.target(name))
	return err
}

// identify says whether a block name stands for a real file, and if not for what, with all writes handed in.
func (m *Mount) identify(path string) (name rules.Name, found home.LookReply, real bool, err error) {
	st, real, err := m.real(path)
	name, ok := m.config.Rules.Match(path)
	if err == nil && ok && name.Err == nil && (!real || regular(st)) {
		found, err = m.look(home.LookRequest{Target: m.target(name), Writers: true}, true)
	}
	return name, found, real && (!found.Exists || found.Published), err
}

func (m *Mount) isDescription(path string) bool {
	file, ok := strings.CutSuffix(path, description.Suffix)
	if ok {
		_, ok = m.config.Rules.MatchFile(file)
	}
	return ok
}

// finalOf returns the checkpoint of which a path is the final name or the description.
func (m *Mount) finalOf(path string) (rules.Name, bool) {
	if m.isDescription(path) {
		path = strings.TrimSuffix(path, description.Suffix)
	}
	return m.config.Rules.MatchFile(path)
}

// Await waits for any publishing that would change a final name or its description, and that the caller cannot
// know to wait for: in the background, or in another rank's close while this one turns to the header.
func (m *Mount) Await(path string) error {
	name, ok := m.finalOf(path)
	if !ok || !m.config.Background && name.Array.Offset == 0 {
		return nil
	}
	_, err := askHome(m, methodAwaitFile, m.target(name))
	return err
}

// unlinkOrdinary leaves a checkpoint and its description to their home while they may be the last good ones.
func (m *Mount) unlinkOrdinary(path string) error {
	name, ok := m.finalOf(path)
	if !ok {
		return m.config.Node.Unlink(path)
	}
	if path == name.File {
		_, err := askHome(m, methodUnlinkFile, m.target(name))
		return err
	}
	if deferred, err := askHome(m, methodDeferred, m.target(name)); deferred || err != nil {
		return err
	}
	return m.config.Node.Unlink(path)
}

// tell sends a bare request to the home of a final name. Any other name has no home.
func (m *Mount) tell(method wire.Method[home.Target, wire.None], file string) error {
	name, ok := m.config.Rules.MatchFile(file)
	if !ok {
		return nil
	}
	_, err := askHome(m, method, m.target(name))
	return err
}

// Described reports whether an ordinary file has a description, and the offset from which that vouches for it.
func (m *Mount) Described(path string) (from int64, ok bool) {
	name, final := m.config.Rules.MatchFile(path)
	if final && name.Array.Offset > 0 {
		return name.Array.Offset, true // its home must hear of a change to the payload in any case
	}
	d, err := description.Read(m.config.Backing, path)
	if d == nil {
		return 0, errors.Is(err, description.ErrVersion)
	}
	// A description that is copied in before its file does not describe that file yet.
	st, err := m.config.Backing.Stat(path)
	return d.Offset, err == nil && (st.Size == d.Size() || final && st.Size > 0)
}

// Removed drops the description of an ordinary file that is about to change, or was unlinked. Outside the
// rules an unlinked file leaves it behind, where rm -r expects to find it.
func (m *Mount) Removed(path string) error {
	if _, final := m.config.Rules.MatchFile(path); !final {
		if _, exists, err := m.real(path); !exists {
			return err
		}
	}
	if err := description.Remove(m.config.Backing, path); err != nil {
		return m.explain(path, err)
	}
	return m.tell(methodForget, path)
}
