package command

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/mounts"
	"github.com/lexfs/lexfs/internal/namespace"
	"github.com/lexfs/lexfs/internal/site"
)

// The stand-in's variables.
const (
	realSrun  = "LEXFS_SRUN"       // where srun is
	srunEnter = "LEXFS_SRUN_ENTER" // RUN:LEXFS, if tasks must enter that run's namespace through that program
)

// SrunStandIn is a link to lexfs under the name srun, for a job's commands. site.Srun says why they need it.
type SrunStandIn struct {
	link  string
	enter string // the value of srunEnter
	real  string // srun, if the link has been put over it
}

// NewSrunStandIn returns nil where no stand-in is needed: outside a Slurm job, and for root unless the mounts
// are in a namespace. It takes the `lexfs run` that has the namespace, if there is one.
func NewSrunStandIn(lexfs, namespaceOf string) (*SrunStandIn, error) {
	if _, err := exec.LookPath("srun"); err != nil || os.Geteuid() == 0 && namespaceOf == "" || os.Getenv("SLURM_JOB_ID") == "" {
		return nil, nil
	}
	s := &SrunStandIn{}
	if namespaceOf != "" {
		s.enter = namespaceOf + ":" + lexfs
	}
	dir, err := privateDir()
	if err == nil {
		s.link = filepath.Join(mounts.Resolve(dir), "srun")
		if err = os.Symlink(mounts.Resolve(lexfs), s.link); err != nil {
			s.Remove()
		}
	}
	if err != nil {
		return nil, exit.Errorf(exit.Unable, "%w: set TMPDIR to a directory that you can write", err)
	}
	return s, nil
}

// Replace puts the stand-in over srun itself in a namespace. Otherwise a script that calls srun by its full
// path would start tasks outside the namespace, where they would use the backing directly.
func (s *SrunStandIn) Replace(n *namespace.Namespace) error {
	srun, _ := exec.LookPath("srun")
	srun, real := unwrap(srun), filepath.Join(filepath.Dir(s.link), "real", "srun")
	err := cmp.Or(os.Mkdir(filepath.Dir(real), 0o700), os.WriteFile(real, nil, 0o600))
	if err == nil {
		err = n.Bind(srun, real)
	}
	if err == nil {
		s.real, err = real, n.Bind(s.link, srun)
	}
	return err
}

// unwrap looks through an outer job's stand-in.
func unwrap(srun string) string {
	if filepath.Base(mounts.Resolve(srun)) != "srun" {
		srun = cmp.Or(os.Getenv(realSrun), srun)
	}
	return mounts.Absolute(srun)
}

// Remove deletes the link and its directory.
func (s *SrunStandIn) Remove() { _ = os.RemoveAll(filepath.Dir(s.link)) }

// privateDir prefers a place where nobody else could make the same name on another node, since srun
// gives its PATH to every node.
func privateDir() (string, error) {
	if cache, err := os.UserCacheDir(); err == nil && os.MkdirAll(cache, 0o700) == nil {
		if dir, err := os.MkdirTemp(cache, "lexfs-srun-"); err == nil {
			return dir, nil
		}
	}
	return os.MkdirTemp("", "lexfs-srun-")
}

// Apply makes cmd, and whatever it starts, use the stand-in.
func (s *SrunStandIn) Apply(cmd *exec.Cmd) {
	srun, _ := exec.LookPath("srun")
	if filepath.Base(cmd.Path) == "srun" && cmd.Err == nil {
		srun, cmd.Path = cmd.Path, s.link
	}
	cmd.Env = append(cmd.Env, realSrun+"="+cmp.Or(s.real, unwrap(srun)), srunEnter+"="+s.enter, "PATH="+filepath.Dir(s.link)+":"+os.Getenv("PATH"))
}

// Srun is the stand-in. It becomes the real srun, and returns only if it cannot.
func Srun(args []string) error {
	srun := os.Getenv(realSrun)
	if srun == "" {
		return exit.Errorf(exit.Usage, "this srun is lexfs's stand-in, which needs %s from lexfs run: keep that variable", realSrun)
	}
	here, _ := os.Getwd() // srun complains of a directory that has no name
	if dir := cmp.Or(os.Getenv("SLURM_REMOTE_CWD"), os.Getenv("SLURM_WORKING_DIR")); filepath.IsAbs(dir) {
		here = dir
	}
	step := site.Srun{Dir: here, Closed: mounts.ExcludesRoot, Help: sync.OnceValue(func() string {
		help, _ := exec.Command(srun, "--help").Output() // without it, Rewrite asks for plainer options
		return string(help)
	})}
	path := filepath.SplitList(os.Getenv("PATH"))
	if run, lexfs, ok := strings.Cut(os.Getenv(srunEnter), ":"); ok {
		step.Enter, step.Closed = namespace.Prefix(lexfs, run), func(string) bool { return true }
	} else {
		path = slices.DeleteFunc(path, func(dir string) bool { return strings.HasPrefix(filepath.Base(dir), "lexfs-srun-") })
	}
	args, err := step.Rewrite(args)
	if err == nil {
		err = os.Setenv("PATH", strings.Join(path, ":"))
	}
	if err != nil {
		return err
	}
	return exit.Errorf(exit.Unable, "cannot run %s: %w", srun, syscall.Exec(srun, append([]string{"srun"}, args...), os.Environ()))
}
