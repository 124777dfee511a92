// Reads and writes the block of config that a form edits. Keys that the form does not show are kept.

/** The API shows this for a stored secret, and keeps the secret if the mask is sent back. */
export const mask = "********";

/**
 * @param {unknown} value
 * @returns {value is Block}
 */
export const isBlock = (value) => typeof value === "object" && value !== null && Object.getPrototypeOf(value) === Object.prototype;

/** Compares two values, whatever the order of their keys. @type {(a: unknown, b: unknown) => boolean} */
export const isSame = (a, b) =>
  isBlock(a) && isBlock(b) ? Object.keys({ ...a, ...b }).every((key) => isSame(a[key], b[key])) : JSON.stringify(a) === JSON.stringify(b);

/** A reference to one value in a config block. Its path is the key that the API's validation errors use. */
export class Slot {
  /**
   * @param {string} path
   * @param {() => unknown} get
   * @param {(value: unknown) => void} set undefined removes the value.
   */
  constructor(path, get, set) {
    this.path = path;
    this.get = get;
    this.set = set;
  }

  /** Returns a slot that holds its own value. @type {(path: string, value: unknown) => Slot} */
  static of(path, value) {
    let held = value;
    return new Slot(
      path,
      () => held,
      (next) => {
        held = next;
      },
    );
  }

  block() {
    const value = this.get();
    return isBlock(value) ? value : {};
  }

  text() {
    const value = this.get() ?? "";
    return typeof value === "string" ? value : JSON.stringify(value);
  }

  /** Returns the slot of a nested key. Given several aliases, it uses the first that is set. @param {string[]} keys */
  at(...keys) {
    const key = keys.find((spelling) => this.block()[spelling] != null) ?? keys[0];
    return new Slot(
      this.path ? `${this.path}.${key}` : key,
      () => this.block()[key],
      (value) => {
        const members = Object.entries({ ...this.block(), [key]: value }).filter(([, member]) => member !== undefined);
        this.set(members.length > 0 ? Object.fromEntries(members) : undefined);
      },
    );
  }
}
