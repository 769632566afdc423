package check

import (
	"errors"
	"fmt"
	"path"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/partial"
	"github.com/lexfs/lexfs/internal/state"
)

func newFinding(name string, st unix.Stat_t) finding {
	return finding{File: File{Path: name, Status: Unverified, Bytes: st.Size, Modified: time.Unix(st.Mtim.Unix())}, Inode: st.Ino}
}

// look judges one name as far as it can be without reading the file. Descriptions, and whatever is not a
// regular file, get no verdict.
func (s *surveyor) look(name string, mayBeDescribed bool) []finding {
	st, err := s.top.Stat(name)
	if gone(err) || err == nil && st.Mode&unix.S_IFMT != unix.S_IFREG {
		return nil
	}
	f := newFinding(name, st)
	if err != nil {
		return []finding{{File: File{Path: name}.judged(Unreadable, "%v", err), Unseen: true}}
	}
	if _, _, ok := partial.Parse(path.Base(name)); ok {
		return s.unpublished(name, name)
	}
	record, recorded := s.record(name)
	if !recorded && s.isDescription(name) {
		return nil
	}
	var d *description.Description
	if mayBeDescribed {
		d, err = description.Read(s.top, name)
	}
	// A checkpoint is synced before it is published, but a crash can lose the note of that.
	_, _, whileHidden := partial.Parse(path.Base(record.Path))
	switch {
	case recorded && (d == nil || !whileHidden):
		f.File.Status, f.File.Reason = explain(record)
	case errors.Is(err, description.ErrDamaged):
		f.File = f.File.judged(Corrupt, "%v", err)
	case err != nil:
		f.File = f.File.judged(Unreadable, "%v", err)
	case d != nil && d.Offset > 0 && st.Size <= d.Offset && d.Checksum == (description.Checksum{}):
		f.File = f.File.judged(Incomplete, "it has only its header")
	case d != nil && d.Size() != st.Size:
		f.File = f.File.judged(Corrupt, "it has %d bytes but its description gives %d", st.Size, d.Size())
	case d != nil:
		d.Prefixes, d.Cuts = nil, nil // they can be large, and no sum needs them
		f.Described = d
	}
	return []finding{f}
}

// isDescription counts a damaged one too, which goes into the verdict on its file.
func (s *surveyor) isDescription(name string) bool {
	file, ok := strings.CutSuffix(name, description.Suffix)
	if !ok {
		return false
	}
	st, err := s.top.Stat(file)
	if ours, _ := description.Is(s.top, name); ours {
		if gone(err) {
			s.warn("%s describes a file that is not there", path.Join(s.top.Path(), name))
		}
		return true
	}
	if err != nil || st.Mode&unix.S_IFMT != unix.S_IFREG {
		return false
	}
	_, err = description.Read(s.top, file)
	return errors.Is(err, description.ErrDamaged)
}

// unpublished judges the hidden file of a checkpoint, and shows it under the given name.
func (s *surveyor) unpublished(hidden, shown string) []finding {
	st, err := s.top.Stat(hidden)
	if err != nil || strings.HasSuffix(hidden, description.Suffix) {
		return nil
	}
	f := newFinding(shown, st)
	f.File = f.File.judged(Incomplete, "it was never published")
	if record, ok := s.record(hidden); ok && record.Live && record.Kind == state.InFlight {
		f.File.Reason = fmt.Sprintf("job %s is still writing it", record.Job)
	} else if ok {
		f.File.Reason = fmt.Sprintf("job %s never published it", record.Job)
		if record.Cause != "" {
			f.File.Reason += " (" + record.Cause + ")"
		}
	}
	if shown != hidden {
		f.File.Reason += "; its bytes are in " + path.Base(hidden)
	}
	return []finding{f}
}

// record returns the gravest record of a file.
func (s *surveyor) record(name string) (gravest state.Record, ok bool) {
	if len(s.evidence) == 0 {
		return gravest, false
	}
	_ = s.top.WithInode(name, func(inode backing.Inode) error { // a file that has just gone has no record
		for _, ev := range s.evidence {
			if r, found := ev.Of(string(inode)); found && r.Kind > gravest.Kind {
				gravest, ok = r, true
			}
		}
		return nil
	})
	return gravest, ok
}

func explain(r state.Record) (Status, string) {
	switch {
	case r.Kind == state.Failed:
		return Incomplete, fmt.Sprintf("job %s lost some of its data (node %d: %s)", r.Job, r.Node, r.Cause)
	case r.Kind == state.Interrupted:
		return Interrupted, fmt.Sprintf("it was open for writing when job %s was stopped; all that was written is stored", r.Job)
	case r.Live:
		return Incomplete, fmt.Sprintf("job %s is running and has not synced it yet", r.Job)
	}
	return Incomplete, fmt.Sprintf("job %s ended before it was synced", r.Job)
}
