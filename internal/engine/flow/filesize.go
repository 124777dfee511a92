package flow

// LargeFileBytes is the size above which attachments wait apart, so that they hold up no others.
const LargeFileBytes = 8 << 20
