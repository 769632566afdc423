package site

import (
	"cmp"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/lexfs/lexfs/internal/exit"
)

// Srun rewrites srun's arguments so that tasks can start inside a user's FUSE mount.
//
// slurmstepd enters the working directory while its real user is still root. The
// kernel keeps such a process out of the mount, and Slurm then starts the tasks in
// /tmp. So they are started in /, and each enters the directory by itself.
type Srun struct {
	Dir    string                // the tasks' directory unless an option names another
	Closed func(dir string) bool // whether slurmstepd is kept out of dir
	Enter  []string              // starts a task, given its directory and its command; by default a shell does
	Help   func() string         // the output of srun --help, which knows the site's plugins
}

// valued are srun's short options that need a value.
const valued = "ABbCcDdeFGiJLMmNnopqrSTtWwx"

// unlisted are options that srun's help may leave out, or list without the value that they take.
const unlisted = " --cpu-bind=\n --cpu_bind=\n --mem-bind=\n --hint=\n --network=\n --container=\n --container-id=\n --whole\n --exact\n --overlap\n"

// Rewrite changes only the steps, or components of a step, that would start in a closed directory.
func (s Srun) Rewrite(args []string) ([]string, error) {
	if i := slices.Index(args, ":"); i >= 0 {
		first, err := s.Rewrite(args[:i])
		rest, restErr := s.Rewrite(args[i+1:])
		return slices.Concat(first, []string{":"}, rest), cmp.Or(err, restErr)
	}
	n, given, unclear := s.options(args)
	dir := cmp.Or(given["chdir"], s.Dir)
	if !filepath.IsAbs(dir) {
		dir = filepath.Join(s.Dir, dir)
	}
	if n == len(args) || !s.Closed(dir) {
		return args, nil
	}
	if unclear != "" {
		return nil, exit.Errorf(exit.Usage, "cannot tell whether srun's %s takes a value: write %[1]s=VALUE, or put it before another option", unclear)
	}
	for _, option := range []string{"multi-prog", "bcast"} {
		if _, ok := given[option]; ok && s.Enter != nil {
			return nil, exit.Errorf(exit.Unable, "--%s tasks cannot enter the user namespace that has the mount: leave that option out, or give lexfs run a --mountpoint on a local disk", option)
		} else if ok {
			return nil, exit.Errorf(exit.Unable, "Slurm cannot start --%s tasks in %s, which is in the mount: give srun a --chdir outside it", option, dir)
		}
	}
	options, command := args[:n], args[n:]
	if n > 0 && args[n-1] == "--" {
		options = args[:n-1]
	}
	enter := s.Enter
	if enter == nil {
		enter = []string{"/bin/sh", "-c", `cd "$0" && exec "$@"`}
	}
	return slices.Concat([]string{"--job-name=" + filepath.Base(command[0])}, options, []string{"--chdir=/"}, enter, []string{dir}, command), nil
}

// options counts the arguments before the command, and gives the options by their long names.
func (s Srun) options(args []string) (n int, given map[string]string, unclear string) {
	given = map[string]string{}
	for n < len(args) && len(args[n]) > 1 && args[n][0] == '-' {
		arg := args[n]
		if n++; arg == "--" {
			break
		}
		name, value, attached := strings.Cut(strings.TrimPrefix(arg, "--"), "=")
		separate := false
		if !strings.HasPrefix(arg, "--") {
			// I, K and k take the rest of the word, but never the next one.
			if i := strings.IndexAny(arg, valued+"IKk"); i > 0 && strings.Contains(valued, arg[i:i+1]) {
				name, value = strings.Replace(arg[i:i+1], "D", "chdir", 1), arg[i+1:]
				separate = value == ""
			}
		} else if !attached && n < len(args) && !strings.HasPrefix(args[n], "-") {
			m := regexp.MustCompile(`(?m)^ +(?:-\w, )?` + regexp.QuoteMeta(strings.ToValidUTF8(arg, "?")) + `([=\[ \n])`).FindStringSubmatch(unlisted + s.Help())
			if m == nil {
				unclear = arg
			}
			separate = m != nil && m[1] == "="
		}
		if separate && n < len(args) {
			value = args[n]
			n++
		}
		given[name] = value
	}
	return n, given, unclear
}
