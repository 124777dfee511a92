package couch

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"mime/multipart"
	"net/textproto"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"
)

// errMalformedMultipart reports a reply with files that is not in the form that was asked for.
var errMalformedMultipart = errors.New("the multipart reply cannot be read")

// An attachmentReply is a document that is followed by the content of its files.
type attachmentReply interface {
	// document returns the JSON at the start. The JSON may be an error in place of a document.
	document() ([]byte, error)
	// nextFile returns the next file, valid until the next call. The document lists the
	// name and stub at this position, but not every server keeps that order.
	nextFile(name string, stub gjson.Result) (realName string, content io.Reader, err error)
}

// A gatewayReply is well-formed multipart, with its files in any order.
type gatewayReply struct {
	contentType string
	body        io.Reader
	parts       *multipart.Reader
}

func newGatewayReply(_, contentType string, body io.Reader) attachmentReply {
	return &gatewayReply{contentType: contentType, body: body}
}

// document returns the first part. In the reply to a bulk read, that part is nested in another.
func (r *gatewayReply) document() ([]byte, error) {
	for range 2 {
		parts := multipartReader(r.contentType, r.body)
		if parts == nil {
			break
		}
		r.parts = parts
		part, err := r.nextPart()
		if err != nil {
			return nil, err
		}
		r.contentType = part.Header.Get("Content-Type")
		r.body = part
	}
	return readAtMost(r.body, maxRowBytes)
}

func (r *gatewayReply) nextFile(string, gjson.Result) (string, io.Reader, error) {
	part, err := r.nextPart()
	if err != nil {
		return "", nil, err
	}
	// Part.FileName would cut "blob_/photo" short.
	_, quoted, _ := strings.Cut(part.Header.Get("Content-Disposition"), "filename=")
	name, err := strconv.Unquote(quoted)
	if err != nil {
		return "", nil, fmt.Errorf("couch: %w: a part has no name", errMalformedMultipart)
	}
	return name, part, nil
}

func (r *gatewayReply) nextPart() (*multipart.Part, error) {
	if r.parts == nil {
		return nil, fmt.Errorf("couch: %w: it has no parts", errMalformedMultipart)
	}
	part, err := r.parts.NextRawPart()
	if _, isBadHeader := errors.AsType[textproto.ProtocolError](err); isBadHeader {
		return nil, fmt.Errorf("couch: %w: a part has a bad header", errMalformedMultipart)
	}
	if err != nil {
		return nil, readFilesError(err)
	}
	return part, nil
}

func readFilesError(err error) error {
	return fmt.Errorf("couch: read the attachments: %w", unexpectedIfEOF(err))
}

// maxHeaderBytes limits the headers of a part, beside the id, name and type in them.
const maxHeaderBytes = 4 << 10

// A couchDBReply only looks like multipart. CouchDB puts ids, names and types in its headers
// unescaped, line breaks included, so no MIME parser can read all of its replies. The files
// come in the document's order and with known lengths, which is enough to find them.
type couchDBReply struct {
	id          string
	contentType string
	reader      *bufio.Reader
	file        io.Reader // the file that nextFile last returned
}

func newCouchDBReply(id, contentType string, body io.Reader) attachmentReply {
	return &couchDBReply{id: id, contentType: contentType, reader: bufio.NewReader(body), file: strings.NewReader("")}
}

func (r *couchDBReply) document() ([]byte, error) {
	isRelated := strings.HasPrefix(r.contentType, "multipart/related")
	if strings.HasPrefix(r.contentType, "multipart/mixed") {
		header, err := r.readBulkHeader()
		if err != nil {
			return nil, err
		}
		isRelated = bytes.Contains(header, []byte("multipart/related"))
	}
	if isRelated {
		if _, err := r.readThrough("\r\n\r\n", maxHeaderBytes); err != nil {
			return nil, err
		}
	}
	return r.readThrough("\n", maxRowBytes) // JSON has no line break of its own.
}

// readBulkHeader returns the header of the first part, from after the document's id.
func (r *couchDBReply) readBulkHeader() ([]byte, error) {
	header, err := r.readThrough("\r\n\r\n", maxHeaderBytes+len(r.id))
	const idField = "\r\nX-Doc-Id: "
	_, fromID, hasID := bytes.Cut(header, []byte(idField))
	for err == nil && hasID && len(fromID) < len(r.id)+len("\r\n\r\n") { // The blank line was inside the id.
		header, err = r.readThrough("\r\n\r\n", maxHeaderBytes+len(r.id))
		fromID = append(fromID, header...)
	}
	if err != nil || !hasID {
		return header, err
	}
	return fromID[len(r.id):], nil
}

func (r *couchDBReply) nextFile(name string, stub gjson.Result) (string, io.Reader, error) {
	if _, err := io.Copy(io.Discard, r.file); err != nil {
		return "", nil, readFilesError(err)
	}
	markers := []string{`filename="` + name + `"`}
	if contentType := stub.Get("content_type").Str; strings.Contains(contentType, "\n") {
		markers = append(markers, "Content-Type: "+contentType)
	}
	for _, marker := range append(markers, "\r\n\r\n") {
		if _, err := r.readThrough(marker, maxHeaderBytes); err != nil {
			return "", nil, err
		}
	}
	length := stub.Get("length")
	if stub.Get("encoding").Exists() {
		length = stub.Get("encoded_length")
	}
	r.file = &exactReader{r.reader, length.Int()}
	return name, r.file, nil
}

// readThrough returns the bytes up to the end of marker, which must begin within limit bytes.
func (r *couchDBReply) readThrough(marker string, limit int) ([]byte, error) {
	var text []byte
	for !bytes.HasSuffix(text, []byte(marker)) {
		if len(text) > limit+len(marker) {
			return nil, fmt.Errorf("couch: %w: a part is not where the document says", errMalformedMultipart)
		}
		more, err := r.reader.ReadSlice(marker[len(marker)-1])
		text = append(text, more...)
		if err == io.EOF && marker == "\n" { // A wrapped EOF means that the reply was cut short.
			break
		}
		if err != nil && !errors.Is(err, bufio.ErrBufferFull) {
			return nil, readFilesError(err)
		}
	}
	return text, nil
}

// An exactReader gives a number of bytes, and fails if there are fewer.
type exactReader struct {
	from io.Reader
	left int64
}

func (r *exactReader) Read(p []byte) (int, error) {
	if r.left <= 0 {
		return 0, io.EOF
	}
	n, err := r.from.Read(p[:min(int64(len(p)), r.left)])
	r.left -= int64(n)
	if r.left == 0 {
		return n, nil
	}
	return n, unexpectedIfEOF(err)
}
