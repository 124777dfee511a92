package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"os"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// The API takes this much in one request, with room for the rest of the body.
const (
	maxBatchItems = 1000
	maxBatchBytes = 900 << 10
)

// documentFlags name documents, along with a command's arguments.
type documentFlags struct {
	file   string
	origin string
}

func (f *documentFlags) register(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.file, "from-file", "", "read document ids from `FILE`, one on each line; - is standard input")
	addOriginFlag(cmd, &f.origin, "the `NAME` of the documents' database or collection, for a job that has many or reads from Kafka")
}

// readIDs returns the distinct IDs among the arguments and in the file.
func (f *documentFlags) readIDs(cmd *cobra.Command, args []string) ([]string, error) {
	args, err := parseIDArguments(args)
	if err != nil {
		return nil, err
	}
	if f.file == "" {
		return distinct(args), nil
	}
	data, err := readInput(cmd.Context(), f.file, cmd.InOrStdin())
	if err != nil {
		return nil, fmt.Errorf("read --from-file: %w", err)
	}
	listed, err := parseIDList(data)
	if err != nil {
		return nil, fmt.Errorf("--from-file %s: %w", f.file, err)
	}
	return distinct(append(args, listed...)), nil
}

// body returns the request that names the documents.
func (f *documentFlags) body(ids []string) map[string]any {
	return map[string]any{"doc_ids": ids, "origin": f.origin}
}

// explain names the flag that cures a refusal, if there is one.
func (f *documentFlags) explain(err error) error {
	if hasCode(err, "invalid") && strings.Contains(err.Error(), "origin") {
		return fmt.Errorf("%w; set the origin with --origin", err)
	}
	return err
}

// parseIDArguments returns the IDs that a command's arguments name.
func parseIDArguments(args []string) (ids []string, err error) {
	for _, id := range args {
		switch {
		case id == "" || !utf8.ValidString(id):
			return nil, usageErrorf("%q is not a document id, since it is empty or not UTF-8", id)
		case id == "-":
			return nil, usageErrorf(`"-" is not taken for a document id; backfill and erase read standard input with --from-file -`)
		}
		ids = append(ids, parseID(id))
	}
	return ids, nil
}

// readInput reads a file, or stdin for "-". If ctx ends first, the read is abandoned.
func readInput(ctx context.Context, path string, stdin io.Reader) ([]byte, error) {
	var data []byte
	result := make(chan error, 1)
	go func() {
		var err error
		if path == "-" {
			data, err = io.ReadAll(stdin)
		} else {
			data, err = os.ReadFile(path) //nolint:gosec // The user names the file.
		}
		result <- err
	}()
	select {
	case err := <-result:
		return data, err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// parseIDList returns the IDs on the lines of a text in UTF-8, or in UTF-16 with a byte order mark.
// It does not guess at spaces or quotes around an ID, since the wrong guess names another document.
func parseIDList(data []byte) ([]string, error) {
	decoded, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil {
		return nil, err
	}
	text := strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(decoded))
	var ids []string
	for i, line := range strings.Split(text, "\n") {
		line = strings.TrimPrefix(line, "\ufeff") // Files that were joined have a mark each.
		trimmed := strings.TrimSpace(line)
		switch {
		case trimmed == "":
		case strings.ContainsAny(line, "\x00\ufffd"): // This also finds bytes that are not UTF-8.
			return nil, fmt.Errorf("line %d is not UTF-8 text; save the list as UTF-8", i+1)
		case parseID(line) != line:
			ids = append(ids, parseID(line))
		case trimmed != line || strings.HasPrefix(line, `"`):
			return nil, fmt.Errorf("line %d has spaces or quotes around its id; remove them, or give the id as an argument if they belong to it", i+1)
		default:
			ids = append(ids, line)
		}
	}
	if len(ids) == 0 {
		return nil, errors.New("the list has no document ids")
	}
	return ids, nil
}

// distinct returns the first occurrence of each text, in order.
func distinct(texts []string) []string {
	seen := map[string]bool{}
	result := []string{}
	for _, text := range texts {
		if !seen[text] {
			seen[text] = true
			result = append(result, text)
		}
	}
	return result
}

// idBatches is like [inBatches], but gives each of a few IDs a request of its own. The API answers
// with totals, so only then can an outcome be put down to an ID.
func idBatches(ids []string) iter.Seq[[]string] {
	if len(ids) <= listedForPeople {
		return slices.Chunk(ids, 1)
	}
	return inBatches(ids)
}

// inBatches splits items into lists that each fit in one request.
func inBatches[T any](items []T) iter.Seq[[]T] {
	return func(yield func([]T) bool) {
		start, size := 0, 0
		for i, item := range items {
			encoded, _ := json.Marshal(item) // The request reports an item that cannot be encoded.
			isFull := i-start == maxBatchItems || i > start && size+len(encoded) > maxBatchBytes
			if isFull {
				if !yield(items[start:i]) {
					return
				}
				start, size = i, 0
			}
			size += len(encoded) + len(",")
		}
		if start < len(items) {
			yield(items[start:])
		}
	}
}
